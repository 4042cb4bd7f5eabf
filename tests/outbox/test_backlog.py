"""A subscriber that has much to read: its parts share one connection, and its shortcuts hold."""

import json

import pytest

from amqpg_outbox import InvalidEvent, payloads
from tests.outbox.conftest import on_our_broker, on_sqlite

ONE_PART_NEVER_RESTS = """
    import threading
    from amqpg_outbox.subscriber.store import Store

    store, turns = Store(inbox, "name", QUEUE, engine, 15, None), []

    def use(name, times):
        for _ in range(times):
            with store.lock:
                turns.append(name)
                time.sleep(0.001)

    threading.Thread(target=use, args=["dispatcher", 3]).start()
    use("reader", 3)
    say(" ".join(turns))
"""


@on_sqlite
@on_our_broker
def test_the_parts_take_turns_on_the_store(script):
    with script(ONE_PART_NEVER_RESTS) as program:
        program.finish()
    assert program.said == [" ".join(["dispatcher", "reader"] * 3)]


@pytest.mark.parametrize(
    "body",
    [
        b"[18446744073709551616, -9223372036854775809, 0.1, -0.0, 1e400]",
        rb'{"a": 1, "a": "\ud800 \u0000"}',
        b'"\xed\xa0\x80"',
        *(
            '{"é": 1}'.encode(encoding)
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")
        ),
    ],
)
def test_a_plain_payload_is_what_json_makes_of_it(body):
    assert repr(payloads.decode_plain(body)) == repr(json.loads(body))


@pytest.mark.parametrize("body", [b"", b"NaN", b"[1,]", b'"\xff"', b"1 2"])
def test_a_body_that_is_not_json_is_refused(body):
    with pytest.raises(InvalidEvent, match="not JSON"):
        payloads.decode_plain(body)
