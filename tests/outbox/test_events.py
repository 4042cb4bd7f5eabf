"""What an event carries, and adding one from asyncio."""

import dataclasses
import enum
import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pydantic
import pydantic.v1
import pytest

from amqpg_outbox import InvalidEvent, payloads
from tests.outbox.conftest import on_our_broker, on_sqlite


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: Decimal
    days: set[date]


class Fields:
    total: Decimal
    at: datetime
    id: uuid.UUID
    colour: Colour
    by_id: dict[uuid.UUID, Decimal]


VALUES = {
    "total": Decimal("12345678901234567890.100"),
    "at": datetime(2030, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=5, minutes=30))),
    "id": uuid.UUID(int=7),
    "colour": Colour.RED,
    "by_id": {uuid.UUID(int=8): Decimal("0.10")},
}


def with_fields(*bases):
    return type("Order", bases, {"__annotations__": dict(Fields.__annotations__)})


KINDS = {
    "dataclass": dataclasses.dataclass(with_fields()),
    "pydantic 1": with_fields(pydantic.v1.BaseModel),
    "pydantic 2": with_fields(pydantic.BaseModel),
    "pydantic dataclass": pydantic.dataclasses.dataclass(with_fields()),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_payload_comes_back_exact_alone_and_nested(name):
    kind = KINDS[name]
    for annotation, sent in ((kind, kind(**VALUES)), (list[kind], [kind(**VALUES)])):
        back = payloads.decoder_for(annotation)(payloads.encode(sent, 1000).encode())
        order = back[0] if isinstance(back, list) else back
        assert back == sent
        assert (str(order.total), order.at.isoformat()) == (
            "12345678901234567890.100",
            "2030-01-02T03:04:05.678901+05:30",
        )
    misfit = payloads.encode(VALUES | {"total": "much"}, 1000).encode()
    with pytest.raises(InvalidEvent, match=r"does not fit Order: .*total"):
        payloads.decoder_for(kind)(misfit)


def test_plain_data_may_hold_typed_values():
    line = Line(Decimal("1.10"), {date(2030, 1, 2)})
    text = payloads.encode({"lines": [line], "colour": Colour.RED, 1: None}, 1000)
    assert text == '{"lines":[{"price":"1.10","days":["2030-01-02"]}],"colour":"red","1":null}'
    assert payloads.decoder_for(Line)(b'\xef\xbb\xbf{"price":1.10,"days":["2030-01-02"]}') == line
    for bad in (Line(float("nan"), set()), [object()], Line, KINDS["pydantic 2"]):
        with pytest.raises(InvalidEvent, match="payload is not JSON"):
            payloads.encode(bad, 1000)


@pytest.mark.parametrize("library", [pydantic, pydantic.v1])
def test_what_a_model_would_send_changed_is_refused(library):
    class Login(library.BaseModel):
        password: library.SecretStr | None = None
        score: float = 0

    for model in (Login(password="hush"), Login(score=float("nan"))):
        with pytest.raises(InvalidEvent):
            payloads.encode(model, 1000)


def test_subclasses_travel_as_their_bases():
    class Frozen(datetime): ...

    class Money(Decimal): ...

    payload = [Frozen(2030, 1, 2, tzinfo=timezone.utc), Money("1.10")]
    assert payloads.encode(payload, 1000) == '["2030-01-02T00:00:00+00:00","1.10"]'


@on_our_broker
def test_headers_and_correlation_arrive_and_the_correlation_is_inherited(shop, bus):
    seen = []

    def handle(session, event):
        seen.append(event)
        shop.outbox.add(session, "next", "inherits")
        shop.outbox.add(session, "next", "has its own", correlation_id=9)

    subscriber = shop.subscriber(bus, handle)
    subscriber.declare()
    headers, id = {"é": "😀", "version": 2**40, "urgent": True}, uuid.uuid4()
    assert shop.add(1, key=7, tenant=3, event_id=id, headers=headers, correlation_id="c") == [
        str(id)
    ]
    [pending] = shop.pending()
    shop.relay(bus.sink()).run_once()
    subscriber.drain()
    for event in (pending, *seen):
        assert (event.id, event.key, event.tenant) == (str(id), "7", "3")
        assert (event.headers, event.correlation_id) == (headers, "c")
    shop.add("outside")
    assert [(e.correlation_id, e.headers) for e in shop.pending()] == [
        ("c", {}),
        ("9", {}),
        (None, {}),
    ]


@on_sqlite
def test_headers_that_could_not_travel_are_refused(shop):
    for headers, complaint in [
        ({"event-key": "k"}, "reserved"),
        ({"CC": "elsewhere"}, "reserved"),
        ({"a": [1]}, "must be text"),
        ({"a": 2**63}, "64-bit"),
        ({"a": "\ud800"}, "Unicode"),
        ({"a" * 256: ""}, "1 to 255"),
        ({"a": "x" * 20_000}, "the limit is"),
    ]:
        with pytest.raises(InvalidEvent, match=complaint):
            shop.add(1, headers=headers)


ASYNC = """
    import asyncio
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    async def main():
        driver = dict(sqlite="aiosqlite", postgresql="asyncpg").get(engine.name, "aiomysql")
        url = engine.url.set(drivername=f"{engine.url.get_backend_name()}+{driver}")
        other = create_async_engine(url)
        async with AsyncSession(other) as session:
            await outbox.add_async(session, "a", "undone", key=1)
            await session.rollback()
            await outbox.add_async(session, "a", "session", key=1)
            later = await outbox.add_async(session, "a", "later", delay=600)
            try:
                outbox.add(session, "a", "sync")
            except SetupError as error:
                say(error)
            await session.commit()
        async with other.begin() as transaction:
            await outbox.add_async(transaction, "a", "connection", key=1)
            say(await outbox.cancel_async(transaction, later))
        await other.dispose()

    asyncio.run(main())
"""


@on_our_broker
def test_asyncio_shares_the_outbox(shop, script):
    with script(ASYNC, mode="unpatched") as program:
        refusal, cancelled = program.finish()
    assert "AsyncSession" in refusal and "add_async" in refusal
    assert (cancelled, shop.status().scheduled) == ("True", 0)
    assert [event.payload for event in shop.pending()] == ["session", "connection"]
