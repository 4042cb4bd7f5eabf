"""Values for Hypothesis to try. Every run tries the same ones."""

import dataclasses
import struct
from datetime import datetime, timezone
from decimal import Decimal

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.properties import Properties

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

METHODS = [
    cls for cls in vars(methods).values() if isinstance(cls, type) and Method in cls.__bases__
]
INTEGER_EDGES = sorted(
    edge
    for bits in (7, 8, 15, 16, 31, 32, 63)
    for edge in (-(2**bits) - 1, -(2**bits), 2**bits - 1, 2**bits)
    if -(2**63) <= edge < 2**63
)

short_text = st.text(max_size=63)  # at most four bytes a character
times = st.datetimes(datetime(1970, 1, 1), timezones=st.just(timezone.utc)).map(
    lambda time: time.replace(microsecond=0, fold=0)
)
decimals = st.builds(
    lambda digits, places: Decimal(f"{digits}e-{places}"),
    st.integers(-(2**31), 2**31 - 1),
    st.integers(0, 255),
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from(INTEGER_EDGES),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.binary(),
    decimals,
    times,
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(short_text, inner), max_leaves=8
)
tables = st.dictionaries(short_text, values, max_size=4)

properties = st.builds(
    Properties,
    **{field.name: st.none() | short_text for field in dataclasses.fields(Properties)}
    | {
        "headers": st.none() | tables,
        "delivery_mode": st.none() | st.integers(0, 255),
        "priority": st.none() | st.integers(0, 255),
        "timestamp": st.none() | times,
    },
)


def sized(data):
    return struct.pack(">I", len(data)) + data


def _fields(wire_values):
    field = st.builds(
        lambda key, value: bytes([len(key)]) + key + value, st.binary(max_size=255), wire_values
    )
    return st.lists(field, max_size=4).map(b"".join).map(sized)


def _tagged(tag, contents):
    return contents.map(lambda data: tag.encode() + data)


_WIDTHS = dict(zip("VtbBsuIifDldT", [0, 1, 1, 1, 2, 2, 4, 4, 4, 5, 8, 8, 8], strict=True))
_wire_values = st.recursive(
    st.one_of(
        *(_tagged(tag, st.binary(min_size=size, max_size=size)) for tag, size in _WIDTHS.items()),
        *(_tagged(tag, st.binary().map(sized)) for tag in "Sx"),
    ),
    lambda inner: (
        _tagged("A", st.lists(inner).map(b"".join).map(sized)) | _tagged("F", _fields(inner))
    ),
    max_leaves=8,
)
#: Well-formed tables as any peer might send them: every tag, with any bytes in it.
wire_tables = _fields(_wire_values)


@st.composite
def damaged(draw, originals):
    """Well-formed bytes with a piece replaced, which gets further into a decoder than noise."""
    data = draw(originals)
    start = draw(st.integers(0, len(data)))
    end = draw(st.integers(start, min(start + 4, len(data))) | st.just(len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[end:]
