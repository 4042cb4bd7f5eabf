"""Dead-lettering that cannot lose the message.

A broker drops a rejected message that its dead-letter exchange cannot route, and tells nobody.
So the client publishes the dead letter itself, confirmed and mandatory, with the history that the
broker would have written.
"""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from amqpg.client.consuming.delivery import Delivery
from amqpg.codec.tables import int64

# RabbitMQ 4 starts `x-death` anew when a published message next dies, which would reset the counts
# of a retry loop. So the history travels under this name too.
_HISTORY = "x-death-history"
_HISTORY_BYTES = _HISTORY.encode()

_Death = dict[str, Any]


def dead_letter_headers(delivery: Delivery, *, keeps_route: bool) -> dict[str, Any]:
    """The headers to add to a copy of the delivery, as if its queue had rejected it."""
    old = delivery.headers
    also_to = {"CC": old["CC"]} if isinstance(old.get("CC"), list) else {}
    death = {
        "count": 1,
        "reason": "rejected",
        "queue": delivery.queue,
        "time": datetime.now(timezone.utc).replace(microsecond=0),
        "exchange": delivery.exchange,
        "routing-keys": [delivery.routing_key, *also_to.get("CC", ())],
    }
    if delivery.expiration is not None:
        death["original-expiration"] = delivery.expiration
    deaths = _combined([death], _deaths(old.get("x-death")))
    exact = [each | {"count": int64(each["count"])} for each in deaths]
    headers: dict[str, Any] = {"x-death": exact, _HISTORY: exact}
    for part in ("reason", "queue", "exchange"):
        headers[f"x-first-death-{part}"] = old.get(f"x-first-death-{part}", death[part])
        headers[f"x-last-death-{part}"] = death[part]
    return headers | also_to if keeps_route else headers


def restore_history(delivery: Delivery) -> None:
    """Put back into `x-death` what the broker has dropped from it."""
    if delivery._header.find(_HISTORY_BYTES) >= 0:  # cheaper than decoding, and than `in`
        headers = delivery.headers
        ours, brokers = _deaths(headers.pop(_HISTORY, None)), _deaths(headers.get("x-death"))
        if ours and brokers and _place(ours[0]) not in map(_place, brokers):
            headers["x-death"] = _combined(brokers, ours)


def _combined(newer: list[_Death], older: list[_Death]) -> list[_Death]:
    """One entry for each queue and reason, newest first, with their counts added."""
    entries = {_place(each): each for each in newer}
    for each in older:
        later = entries.get(_place(each), {"count": 0})
        entries[_place(each)] = each | {"count": min(each["count"] + later["count"], 2**63 - 1)}
    return list(entries.values())


def _place(death: _Death) -> tuple[str, str]:
    return str(death.get("queue")), str(death.get("reason"))


def _deaths(header: object) -> list[_Death]:
    entries = header if isinstance(header, list) else []
    return [each for each in entries if isinstance(each, dict) and type(each.get("count")) is int]
