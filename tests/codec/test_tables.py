import contextlib
import re
import struct
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pika.data
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpg.codec.tables import check_table, decode_table, encode_table, split_table
from amqpg.errors import DecodeError, EncodeError
from tests.codec.strategies import INTEGER_EDGES, damaged, seeded, sized, tables, wire_tables


def decode(data):
    table, end = decode_table(data)
    assert end == len(data)
    return table


def holding(value):
    return sized(b"\x01k" + value)


def nested(levels):
    """A table that is `levels` deep, counting itself."""
    inner = b"".join(b"A" + struct.pack(">I", 5 * left) for left in reversed(range(levels - 1)))
    return holding(inner)


# Comparing reprs tells 1 from True and 1.0, and Decimal("1.0") from Decimal("1.00").


@seeded
@given(tables)
def test_a_table_survives_with_its_types(table):
    assert repr(decode(encode_table(table))) == repr(table)


@pytest.mark.parametrize(
    "value",
    [0.1, -0.0, float("inf"), float("nan"), Decimal("-1.50"), b"", "", [], {}, *INTEGER_EDGES],
    ids=repr,
)
def test_a_delicate_value_survives(value):
    assert repr(decode(encode_table({"k": value}))["k"]) == repr(value)


def test_a_time_keeps_its_instant_whatever_its_zone():
    time = datetime(2030, 6, 1, 12, tzinfo=timezone(timedelta(hours=5, minutes=30)))
    assert decode(encode_table({"k": time})) == {"k": time}


@seeded
@given(tables)
def test_pika_writes_the_same_bytes(table):
    pieces = []
    pika.data.encode_table(pieces, table)
    assert encode_table(table) == b"".join(pieces)


@pytest.mark.parametrize(
    ("wire", "value"),
    [
        (b"b\xff", -1),
        (b"B\xff", 255),
        (b"s\xff\xff", -1),  # a short string in the specification
        (b"u\xff\xff", 65535),
        (b"I\xff\xff\xff\xff", -1),
        (b"i\xff\xff\xff\xff", 2**32 - 1),
        (b"l" + b"\xff" * 8, -1),  # unsigned in the specification
        (b"f\x3f\xc0\x00\x00", 1.5),
        (b"t\x02", True),
        (b"x" + sized(b"a"), b"a"),
        (b"D\x02\xff\xff\xff\x6a", Decimal("-1.50")),
    ],
)
def test_tags_are_read_as_rabbitmq_means_them(wire, value):
    assert repr(decode(holding(wire))) == repr({"k": value})


@seeded
@given(wire_tables)
def test_whatever_decodes_encodes_again(data):
    table = decode(data)
    assert repr(decode(encode_table(table))) == repr(table)
    assert repr(decode(encode_table(split_table(data)[0]))) == repr(table)
    assert check_table(data, 0, 64) == len(data)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(sized(b"\x02\xff\xfeV"), id="key that is not UTF-8"),
        pytest.param(holding(b"S" + sized(b"\xed\xa0\x80\xff")), id="text that is not UTF-8"),
        pytest.param(holding(b"T" + b"\xff" * 8), id="last timestamp"),
        pytest.param(holding(b"T" + struct.pack(">Q", 253402300800)), id="year 10000"),
        pytest.param(holding(b"T" + struct.pack(">Q", 253402300799)), id="year 9999"),
        *(pytest.param(nested(levels), id=f"{levels} deep") for levels in (64, 65, 20000)),
    ],
)
def test_an_odd_field_is_kept_byte_for_byte(data):
    assert encode_table(decode(data)) == data


def test_a_split_table_keeps_narrow_types():
    data = sized(b"\x01ab\x01\x01bf\x3f\xc0\x00\x00")
    assert encode_table(split_table(data)[0]) == data


def test_the_check_counts_levels():
    assert check_table(nested(64), 0, 64) == len(nested(64))
    with pytest.raises(DecodeError, match="too deep"):
        check_table(nested(65), 0, 64)


@seeded
@given(st.binary() | st.binary().map(sized) | damaged(wire_tables))
def test_bad_bytes_raise_our_error_and_the_check_agrees(data):
    ends = []
    for read in (lambda: decode_table(data)[1], lambda: check_table(data, 0, 64)):
        with contextlib.suppress(DecodeError):
            ends.append(read())
    assert ends in ([], [*ends[:1]] * 2)


@pytest.mark.parametrize(
    "value",
    [
        {1},
        object(),
        2**63,
        -(2**63) - 1,
        Decimal(2**31),
        Decimal("1e-256"),
        Decimal("1e999999999"),
        Decimal("NaN"),
        datetime(1969, 1, 1, tzinfo=timezone.utc),
        "\ud800",
        {1: "key is not text"},
        {"k" * 256: 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_gives_the_path_to_the_value(value):
    with pytest.raises(EncodeError, match=re.escape("headers['outer'][1]")):
        encode_table({"outer": [0, value]}, "headers")


def test_a_table_that_holds_itself_is_refused():
    table = {}
    table["self"] = table
    with pytest.raises(EncodeError, match="nested"):
        encode_table(table)


def test_a_subclass_of_str_is_encoded_as_its_text():
    class Name(str):
        pass

    text = "caf\u00e9 \udcff"
    assert encode_table({Name(text): Name(text)}) == encode_table({text: text})
