"""The summary of a content header says what the general codec says."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.broker.model.message import NO_TTL
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.header_summary import DIRECT_REPLY, HeaderSummary
from amqpg.codec.properties import Properties, decode_header, encode_header
from amqpg.errors import DecodeError
from tests.codec.strategies import damaged, seeded

names = st.sampled_from(["", "C", "CC", "cc", "BCC", "CCC", "ACC", "BCCC", "trace"])
values = st.sampled_from([None, 1, 2**40, "\x02CC", b"\x03BCC", ["a"], {"CC": [[]]}])
choices = {field.name: names for field in dataclasses.fields(Properties)} | {
    "headers": st.dictionaries(names, values),
    "delivery_mode": st.integers(0, 3),
    "priority": st.integers(0, 255),
    "reply_to": st.sampled_from(["", DIRECT_REPLY, DIRECT_REPLY + "x", DIRECT_REPLY[:-1]]),
    "expiration": st.integers(0, 2**33).map(str),
    "timestamp": st.integers(0, 2**64 - 1),
}
headers = st.builds(
    encode_header,
    st.integers(0, 2**64 - 1),
    st.builds(Properties, **{name: st.none() | each for name, each in choices.items()}),
)


def decoded(header):
    size, found = decode_header(header)
    user_id = found.user_id
    return {
        "body_size": size,
        "persistent": found.delivery_mode == 2,
        "priority": found.priority or 0,
        "ttl": NO_TTL if found.expiration is None else int(found.expiration),
        "user_id": None if user_id is None else user_id.encode("utf-8", "surrogateescape"),
        "has_copies": not {"CC", "BCC"}.isdisjoint(found.headers or ()),
        "wants_direct_reply": found.reply_to == DIRECT_REPLY,
    }


@settings(seeded, max_examples=150)
@given(st.lists(headers | damaged(headers), min_size=1, max_size=2))
def test_whole_and_damaged_headers_one_after_another(headers):
    summary = HeaderSummary(64)
    for header in headers + headers[-1:]:
        try:
            summary.read(header)
        except DecodeError:
            assert is_refused(header)
        except Refusal as refusal:
            assert "invalid expiration" in str(refusal)
        else:
            expected = decoded(header)
            assert {name: getattr(summary, name) for name in expected} == expected


def is_refused(header):
    try:
        decode_header(header)
    except DecodeError:
        return True
    return False


def test_every_cut_and_every_changed_byte_of_a_table():
    table = {"CC": ["a"], "n": 1, "inner": {"s": "text", "v": None}, "t": True}
    whole = encode_header(1, Properties(headers=table, timestamp=1, user_id="u"))
    for at in range(14, len(whole)):
        changed = [whole[:at] + bytes([byte]) + whole[at + 1 :] for byte in b"\0\1\5AFSV\xff"]
        for header in (whole[:at], *changed):
            if is_refused(header):
                with pytest.raises(DecodeError):
                    HeaderSummary(64).read(header)
            else:
                HeaderSummary(64).read(header)


@pytest.mark.parametrize("nest", [lambda value: [value], lambda value: {"k": value}])
def test_the_headers_themselves_count_as_one_level(nest):
    three_deep = nest(nest(nest(1)))
    HeaderSummary(4).read(encode_header(0, Properties(headers={"k": three_deep})))
    with pytest.raises(DecodeError, match="too deep"):
        HeaderSummary(4).read(encode_header(0, Properties(headers={"k": nest(three_deep)})))
