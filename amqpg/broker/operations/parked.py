"""Messages that a consumer has parked or a queue has dead-lettered: why, and the way back.

The headers are those that amqpg's client and the outbox's subscribers write. A subscriber's parked
event holds its key, so it is sent back or discarded through `<queue>.released`, to free the key.
One with no key is discarded that way too, since the subscriber's inbox counts its parked events.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import gevent

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.storage import QueueSpec
from amqpg.broker.operations.browsing import sifting
from amqpg.broker.operations.operator import Visit
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_short_string

FAILURE_HEADERS = ("x-failed-attempts", "x-failed-at", "x-error", "x-traceback", "x-retry-route")
_DEAD, _RELEASED, _LOCK = ".dead", ".released", ".lock"
_LOCK_PATIENCE = 10.0
_RETRY_SECONDS = 0.01
_MAX_ERROR = 200
_MAX_REASONS = 20
#: A long number, a hash or a UUID, by which errors of one kind differ.
_IDENTIFIER = re.compile(r"\b(?=[0-9a-fx-]*[0-9])[0-9a-f][0-9a-fx-]{3,}\b")


@dataclass(frozen=True)
class Failure:
    #: The name of its group: the start of its error. Empty if the message tells of none.
    error: str = ""
    #: The queue in which it failed, and the exchange and routing key by which it came there.
    origin: str | None = None
    route: tuple[str, str] | None = None
    #: Whether a subscriber has parked it, and whether it then has a key.
    is_in_inbox: bool = False
    holds_key: bool = False


def failure_of(message: Message, queue: str) -> Failure:
    headers = decode_header(message.header)[1].headers or {}
    error = headers.get("x-error")
    if not (error and queue.endswith(_DEAD)):
        match headers.get("x-death"):
            case [{"queue": str(name), "reason": str(reason)} as death, *_]:
                keys = death.get("routing-keys")
                key = keys[0] if isinstance(keys, list) and keys else None
                return Failure(
                    f"{reason[:_MAX_ERROR]} in {name[:255]}",
                    name,
                    _route(death.get("exchange"), key),
                )
    # That header names where it failed first, which may be before the queue that parked it.
    first = headers.get("x-original-queue")
    origin = first if isinstance(first, str) else None
    if queue.endswith(_DEAD) and f"{origin}".removeprefix("amq.") + _DEAD != queue:
        origin = queue.removesuffix(_DEAD)
    route = _route(headers.get("x-original-exchange"), headers.get("x-original-routing-key"))
    is_in_inbox = "x-ticket" in headers and queue.endswith(_DEAD)
    return Failure(
        _IDENTIFIER.sub("…", _as_text(error)[:_MAX_ERROR].partition("\n")[0]),
        origin,
        route if origin == first else None,
        is_in_inbox,
        is_in_inbox and headers.get("event-key") is not None,
    )


def _as_text(value: Any) -> str:
    data = value if isinstance(value, bytes) else str(value or "").encode(errors="replace")
    return data.decode(errors="replace")


def _route(exchange: Any, key: Any) -> tuple[str, str] | None:
    fit = all(isinstance(n, str) and len(n.encode(errors="replace")) < 256 for n in (exchange, key))
    return (exchange, key) if fit else None


def id_of(entry: Entry, message: Message) -> str:
    """A position may be used again after a restart or a deletion, but not at the same time."""
    return f"{entry.position}-{message.priority}-{message.arrived}"


@dataclass(frozen=True)
class Selection:
    """With neither `ids` nor `error`, it is every message."""

    ids: frozenset[str] | None = None
    error: str | None = None
    #: The most to act on, oldest first.
    limit: int | None = None


@dataclass
class Outcome:
    done: int = 0
    #: How many of the chosen stay where they are, for each reason.
    left: Counter[str] = field(default_factory=Counter)


def send_back(visit: Visit, name: str, selection: Selection) -> Outcome:
    """Each leaves the queue and enters its origin in one commit, so a crash loses none."""
    visit.permit("write", "exchange", "")
    return _remove(visit, name, selection, discard=False)


def discard(visit: Visit, name: str, selection: Selection) -> Outcome:
    return _remove(visit, name, selection, discard=True)


def _remove(visit: Visit, name: str, selection: Selection, discard: bool) -> Outcome:
    visit.permit("read", "queue", name)
    queue, outcome = visit.vhost.queue(name, visit.owner), Outcome()
    try:
        with _locked(visit, name), sifting(visit, queue) as (entries, remove):
            for message, failure in _chosen(queue, entries, selection):
                reason = _dispatch(visit, message, failure, discard, remove)
                if reason is None:
                    outcome.done += 1
                else:
                    is_listed = reason in outcome.left or len(outcome.left) < _MAX_REASONS
                    outcome.left[reason if is_listed else "of other reasons"] += 1
    finally:
        deed = "discarded" if discard else "sent back"
        visit.note(f"{deed} {outcome.done} messages of queue %r", name)
    visit.wait_for_sync()
    return outcome


def _chosen(
    queue: Queue, entries: Iterator[Entry], selection: Selection
) -> Iterator[tuple[Message, Failure]]:
    ids, wanted = selection.ids, selection.limit
    last = max((int(each.partition("-")[0]) for each in ids or ()), default=-1)
    if ids is not None and wanted is None:
        wanted = len(ids)
    while wanted != 0 and (entry := next(entries, None)):
        message = entry.message
        assert message is not None
        if ids is not None and id_of(entry, message) not in ids:
            if entry.position >= last and not queue.options.max_priority:
                return
            continue
        failure = failure_of(message, queue.spec.name)
        if selection.error in (None, failure.error):
            wanted = wanted and wanted - 1
            yield message, failure


def _dispatch(
    visit: Visit, message: Message, failure: Failure, discard: bool, remove: Callable[[], None]
) -> str | None:
    """Remove it, and pass it on if it has somewhere to go. Or else say why it must stay."""
    vhost, released = visit.vhost, f"{failure.origin}{_RELEASED}"
    is_released = failure.holds_key or (
        discard and failure.is_in_inbox and released in vhost.queues
    )
    if discard and not (is_released and failure.origin in vhost.queues):
        remove()
        return None
    if failure.origin is None:
        return "nothing says where they came from"
    visit.permit("write", "exchange", "")
    _wait_for_room(visit, len(message.body) + len(message.header))
    name = released if is_released else failure.origin
    target = vhost.queues.get(name)
    if target is None:
        return f"queue '{name:.255}' does not exist"
    if target.would_overflow(1, len(message.body)):  # it would refuse this one, or drop another
        return f"queue '{name}' is full"
    route = failure.route or ("", name)
    copy = _fresh_copy(message, route, discard, vhost.services.timers.clock())
    remove()
    target.offer(copy)
    return None


def _wait_for_room(visit: Visit, size: int) -> None:
    store = visit.vhost.services.store
    while not (why := store.failure or store.refusal) and not store.has_room_for(size):
        if not (store.congested or store.has_unsynced()):
            why = "it is nearly full"
            break
        gevent.sleep(_RETRY_SECONDS)
    if why:
        raise Refusal(Reply.INTERNAL_ERROR, f"cannot write to the disk: {why}")


def _fresh_copy(message: Message, route: tuple[str, str], discarded: bool, now: int) -> Message:
    """Without its failure, so that it has all its attempts before it."""
    size, properties = decode_header(message.header, exact=True)
    headers = {k: v for k, v in (properties.headers or {}).items() if k not in FAILURE_HEADERS}
    properties.headers = (headers | {"x-discarded": True} if discarded else headers) or None
    address = b"".join(encode_short_string(part, "an original route") for part in route)
    header, body = encode_header(size, properties), message.body
    return Message(address, header, body, message.persistent, message.priority, message.ttl, now)


@contextmanager
def _locked(visit: Visit, name: str) -> Iterator[None]:
    """Whoever goes through a dead queue hides its messages, so all take turns by one lock.

    A subscriber would otherwise find its parked events missing.
    """
    vhost, lock, deadline = visit.vhost, name + _LOCK, monotonic() + _LOCK_PATIENCE
    if not name.endswith(_DEAD) or name.removesuffix(_DEAD) + _RELEASED not in vhost.queues:
        yield
        return
    while lock in vhost.queues:
        if monotonic() > deadline:
            raise Refusal(Reply.RESOURCE_LOCKED, f"another program is going through '{name}'")
        gevent.sleep(_RETRY_SECONDS)
    spec = QueueSpec(vhost.name, lock, durable=False, exclusive=True)
    vhost.declare_queue(spec, visit.owner)
    try:
        yield
    finally:
        visit.complete(vhost.remove_exclusive_queues(visit.owner))
