"""The client's hand-tuned paths give what the general codec gives."""

from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpg.codec import content, frames, methods
from amqpg.codec.properties import FLAGS, decode_header, encode_header
from amqpg.codec.tables import read_long_long
from amqpg.errors import DecodeError
from tests.codec.strategies import properties, seeded, short_text

channels = st.integers(1, 65535)


@seeded
@given(properties, st.integers(0, 2**64 - 1))
def test_properties(properties, size):
    keywords = {field.name: getattr(properties, field.name) for field in fields(properties)}
    header = content.encode_properties(size, **keywords)
    assert header == encode_header(size, properties)
    assert read_long_long(header, 4) == size
    assert repr(content.read_headers(header)) == repr(decode_header(header)[1].headers or {})
    for name, flag in FLAGS.items():
        general = getattr(decode_header(header)[1], name)
        assert repr(content.read_property(header, flag)) == repr(general)


@pytest.mark.parametrize("name", FLAGS)
def test_a_property_that_is_cut_short(name):
    values = {"headers": {"a": 1}, "delivery_mode": 2, "priority": 1, "timestamp": 1}
    header = content.encode_properties(0, **{"content_type": "a", name: values.get(name, "text")})
    for size in range(len(header)):
        with pytest.raises(DecodeError, match="cut short"):
            content.read_property(header[:size], FLAGS[name])


@seeded
@given(short_text, short_text, st.booleans())
def test_routes(exchange, key, mandatory):
    general = methods.BasicPublish(exchange, key, mandatory).encode()
    assert content.encode_route(exchange, key, mandatory) == general
    assert content.read_short_string(general, 6) == exchange


@pytest.mark.parametrize("size", [0, 1, 4087, 4088, 4089, 3 * 4088, 20_000])
def test_a_publish_at_each_frame_boundary(size):
    method, body = methods.BasicPublish("x", "key"), b"b" * size
    general = method.frame(300) + frames.encode_content(300, b"header", body, 4096)
    assert b"".join(content.frame_publish(300, method.encode(), b"header", body, 4096)) == general


@seeded
@given(channels, st.integers(0, 2**64 - 1))
def test_acks(channel, tag):
    assert content.frame_ack(channel, tag) == methods.BasicAck(tag).frame(channel)
