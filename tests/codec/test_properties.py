import contextlib
import dataclasses

import pika.frame
import pika.spec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.codec.properties import Properties, decode_header, encode_header
from amqpg.errors import DecodeError, EncodeError
from tests.codec.strategies import damaged, properties, seeded

sizes = st.integers(0, 2**64 - 1)


@seeded
@given(sizes, properties)
def test_a_header_survives(size, properties):
    payload = encode_header(size, properties)
    assert decode_header(payload) == (size, properties)
    assert encode_header(*decode_header(payload, exact=True)) == payload


@seeded
@given(sizes, properties)
def test_pika_writes_the_same_bytes(size, properties):
    theirs = pika.spec.BasicProperties(**dataclasses.asdict(properties))
    if properties.timestamp is not None:
        theirs.timestamp = int(properties.timestamp.timestamp())
    assert encode_header(size, properties) == pika.frame.Header(1, size, theirs).marshal()[7:-1]


def test_odd_properties_are_kept_byte_for_byte():
    odd = pika.spec.BasicProperties(timestamp=2**64 - 1, message_id=b"\xff")
    payload = pika.frame.Header(1, 0, odd).marshal()[7:-1]
    assert encode_header(*decode_header(payload)) == payload


@settings(seeded, max_examples=300)
@given(st.binary() | damaged(st.builds(encode_header, sizes, properties)), st.booleans())
def test_bad_bytes_raise_only_our_error(payload, exact):
    with contextlib.suppress(DecodeError):
        header = decode_header(payload, exact=exact)
        assert repr(decode_header(encode_header(*header), exact=exact)) == repr(header)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("message_id", 42),
        ("reply_to", "q" * 256),
        ("priority", 256),
        ("timestamp", -1),
        ("timestamp", "now"),
        ("headers", {"tags": {"a"}}),
    ],
)
def test_an_error_names_the_property(field, value):
    with pytest.raises(EncodeError, match=f"^{field}"):
        encode_header(0, Properties(**{field: value}))
