"""Dead-lettering: republishing what a queue discards, with its history in the headers."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import NO_TTL, Message
from amqpg.broker.model.router import Router, routing_keys
from amqpg.broker.model.services import Services
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.tables import (
    Encoded,
    Timestamp,
    encode_short_string,
    int64,
    split_array,
    split_table,
)

if TYPE_CHECKING:
    from amqpg.broker.model.queue import Queue

_Death = tuple[Any, Any]  # queue and reason, as a client may have written them


class DeadLetters:
    """One virtual host's dead letters.

    A republished message can make its new queue discard another. That one waits here for its turn,
    so chains of any length run in a loop, yet end within the same commit of the store.
    """

    def __init__(self, router: Router, services: Services) -> None:
        self._router = router
        self._services = services
        self._waiting: deque[tuple[Queue, Message, str]] = deque()

    def post(self, queue: Queue, message: Message, reason: str) -> None:
        if queue.options.dead_letter_exchange is None:
            self._report(Kind.MESSAGE_DROPPED, queue, message, reason)
            return
        self._waiting.append((queue, message, reason))
        if len(self._waiting) > 1:  # a call further up the stack is at work
            return
        try:
            while self._waiting:
                self._republish(*self._waiting[0])
                self._waiting.popleft()
        finally:
            self._waiting.clear()

    def _republish(self, queue: Queue, message: Message, reason: str) -> None:
        letter, more_keys, deaths = _rewrite(queue, message, reason, self._services.timers.clock())
        route = self._router.route(letter.address)
        found = self._router.find(route, letter, more_keys) if route else []
        targets = [target for target in found if not _is_cycle(deaths, target.spec.name)]
        kind = Kind.MESSAGE_DEAD_LETTERED if targets else Kind.MESSAGE_DROPPED
        self._report(kind, queue, message, reason)
        for target in targets:
            target.offer(letter)

    def _report(self, kind: Kind, queue: Queue, message: Message, reason: str) -> None:
        self._services.report(kind, queue.spec.vhost, message, queue=queue.spec.name, reason=reason)


def _is_cycle(deaths: list[_Death], target: str) -> bool:
    """Whether the message has died in `target` before, and no client has rejected it since."""
    for queue, reason in deaths:
        if reason == "rejected":
            return False
        if queue == target:
            return True
    return False


def _rewrite(
    queue: Queue, message: Message, reason: str, now: int
) -> tuple[Message, list[str], list[_Death]]:
    """Return the dead letter, its CC and BCC keys, and where it has died, newest first."""
    # Exact values, since a client in a typed language would notice a narrower integer.
    size, properties = decode_header(message.header, exact=True)
    headers = properties.headers = properties.headers or {}
    copies = routing_keys(headers.get("CC"))
    death: dict[str, Any] = {
        "count": int64(1),
        "reason": reason,
        "queue": queue.spec.name,
        "time": Timestamp(now // 1000),
        "exchange": message.exchange,
        "routing-keys": [message.routing_key, *copies],
    }
    if properties.expiration is not None:
        death["original-expiration"] = properties.expiration
        properties.expiration = None
    for field in ("reason", "queue", "exchange"):
        if "x-death" not in headers:
            headers[f"x-first-death-{field}"] = death[field]
        headers[f"x-last-death-{field}"] = death[field]
    headers["x-death"], deaths = _add_death(headers.get("x-death"), death)

    key, blind_keys = queue.options.dead_letter_key, b""
    if key is None:
        key, blind_keys = message.routing_key, message.blind_keys
        copies += routing_keys(Encoded(blind_keys) if blind_keys else None)
    else:
        headers.pop("CC", None)
        copies = []
    address = encode_short_string(queue.options.dead_letter_exchange, "exchange")
    address += encode_short_string(key, "routing key")
    header = encode_header(size, properties)
    persistent = properties.delivery_mode == 2
    letter = Message(address, header, message.body, persistent, message.priority, NO_TTL, now)
    letter.blind_keys = blind_keys
    return letter, copies, deaths


def _add_death(history: Encoded | None, death: dict[str, Any]) -> tuple[list[Any], list[_Death]]:
    """Put `death` first in x-death, or count it on the entry of the same queue and reason."""
    newest = (death["queue"], death["reason"])
    entries: list[Any] = [death]
    deaths: list[_Death] = [newest]
    for entry in split_array(history) if history and history.data[:1] == b"A" else []:
        if entry.data[:1] != b"F":
            continue
        fields = split_table(entry.data, 1)[0]
        queue, reason, count = (
            fields[name].decode() if name in fields else None
            for name in ("queue", "reason", "count")
        )
        if (queue, reason) == newest:
            count = count if type(count) is int else 1
            entries[0] = fields | {"count": int64(min(count + 1, 2**63 - 1))}
        else:
            entries.append(entry)
            deaths.append((queue, reason))
    return entries, deaths
