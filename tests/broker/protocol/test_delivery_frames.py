"""A consumer's frames are those that the general codec gives, whatever it was sent before."""

from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.broker.model.message import NO_TTL, Message
from amqpg.broker.protocol.delivery_frames import DeliveryFrames
from amqpg.codec.frames import encode_content
from amqpg.codec.methods import BasicDeliver
from amqpg.codec.tables import encode_short_string
from tests.codec.strategies import seeded, short_text

names = st.sampled_from(["", "a", "é" * 100, "b" * 255])
sizes = st.sampled_from([0, 1, 255, 256, 257, 4088, 4089, 16383, 16384, 65535, 65536, 140_000])
tags = st.integers(1, 2**64 - 1) | st.sampled_from([1, 255, 256, 2**32 - 1, 2**32, 2**64 - 1])
deliveries = st.lists(
    st.tuples(tags, st.booleans(), names, names, sizes, sizes), min_size=2, max_size=4
)


@settings(seeded, max_examples=60)
@given(st.integers(1, 65535), short_text, st.sampled_from([4096, 131072]), deliveries)
def test_any_row_of_deliveries(channel, consumer_tag, frame_max, deliveries):
    frames, made, expected = DeliveryFrames(channel, consumer_tag, frame_max), [], []
    for tag, redelivered, exchange, key, header_size, body_size in deliveries:
        address = encode_short_string(exchange, "") + encode_short_string(key, "")
        header, body = b"h" * header_size, b"b" * body_size
        message = Message(address, b"", body, False, 0, NO_TTL, 0)
        if frames.is_small(message):
            made.append([frames.joined(tag, redelivered, message, header)])
        else:
            made.append(frames.in_pieces(tag, redelivered, message, header))
        method = BasicDeliver(consumer_tag, tag, redelivered, exchange, key)
        expected.append(method.frame(channel) + encode_content(channel, header, body, frame_max))
    # Joined only now, as a write buffer is: no piece may change while it waits there.
    assert [b"".join(pieces) for pieces in made] == expected
