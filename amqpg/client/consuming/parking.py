"""A queue's retry queues and its dead queue, for consumers and the outbox's subscribers alike.

    <queue> ──failed──> <queue>.retry.<ms> ──expired──> <queue>
            └─given up─> <queue>.dead

Copies travel by the default exchange, so no other consumer sees them. A retry queue is named
after its delay, so changing the delays declares new queues and contradicts no old one. The names
of these queues and headers are a format: users' queues hold messages that carry them.
"""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, Protocol

from amqpg.client.message import Message
from amqpg.errors import (
    AccessRefused,
    EncodeError,
    NotFound,
    PreconditionFailed,
    Unroutable,
    causes,
    describe,
)

FAILED_ATTEMPTS = "x-failed-attempts"
FAILED_AT = "x-failed-at"
ERROR = "x-error"
TRACEBACK = "x-traceback"
ORIGINAL_QUEUE = "x-original-queue"
ORIGINAL_EXCHANGE = "x-original-exchange"
ORIGINAL_ROUTING_KEY = "x-original-routing-key"
#: On a retry copy: the queue that it returns to, and the exchange and key by which it came there.
RETRY_ROUTE = "x-retry-route"
_RETRY_ROUTE_BYTES = RETRY_ROUTE.encode()
FAILURE_HEADERS = (FAILED_ATTEMPTS, FAILED_AT, ERROR, TRACEBACK, RETRY_ROUTE)

_MAX_NAME_BYTES = 255
_MAX_TRACEBACK_BYTES = 4000
# RabbitMQ 4 drops a quorum queue's message after 20 returns unless told otherwise, and a restart
# or a look at the dead queue is a return. Its "no limit" of -1 is unknown to RabbitMQ 3.
_NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}
_AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


class ParkingChannel(Protocol):
    """The two calls of a `Channel` that parking needs."""

    def declare_queue(
        self, name: str, *, arguments: Mapping[str, Any] | None = ..., passive: bool = ...
    ) -> object: ...

    def publish_copy(
        self,
        delivery: Message,
        exchange: str,
        routing_key: str,
        *,
        headers: Mapping[str, Any] | None = ...,
        drop_headers: Iterable[str] = ...,
    ) -> None: ...


class Parking:
    """New queues get `queue_type`, or for None the virtual host's default."""

    def __init__(
        self, queue: str, retry_delays: Sequence[float] = (), queue_type: str | None = None
    ) -> None:
        for delay in retry_delays:
            if not (isinstance(delay, int | float) and 0.001 <= delay < math.inf):
                raise ValueError(
                    "each of retry_delays must be a finite time of 0.001 seconds or more, "
                    f"not {delay!r}"
                )
        self.queue = queue
        stem = queue.removeprefix("amq.")  # only the broker may make names that start so
        self.dead_queue = f"{stem}.dead"
        delays_ms = [round(delay * 1000) for delay in retry_delays]
        self._retry_queues = [f"{stem}.retry.{ms}" for ms in delays_ms]
        #: Each retry queue, with its delay.
        self.delays_ms = dict(zip(self._retry_queues, delays_ms, strict=True))
        self._type = queue_type
        if any(len(name.encode()) > _MAX_NAME_BYTES for name in self._retry_queues):
            raise ValueError(
                f"the queue needs a name that fits {_MAX_NAME_BYTES} bytes with .retry.<ms> added"
            )

    @property
    def queues(self) -> list[str]:
        """The dead queue, the work queue and each retry queue."""
        return [self.dead_queue, self.queue, *self.delays_ms]

    def queue_after(self, attempt: int) -> str:
        """Where a message goes when that attempt, counted from 1, has failed."""
        retries = self._retry_queues
        return retries[attempt - 1] if attempt <= len(retries) else self.dead_queue

    def delay_after(self, attempt: int) -> float | None:
        """The seconds until the next attempt, if there is one."""
        ms = self.delays_ms.get(self.queue_after(attempt))
        return None if ms is None else ms / 1000

    def declare(self, channel: ParkingChannel, name: str) -> bool:
        """Declare one of `queues`. False if it exists with other arguments, and so stays."""
        common: dict[str, Any] = {} if self._type is None else {"x-queue-type": self._type}
        for_quorum: dict[str, Any] = dict(_NO_DELIVERY_LIMIT)
        if name in self.delays_ms:
            common["x-message-ttl"] = self.delays_ms[name]
            common |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.queue}
            for_quorum |= _AT_LEAST_ONCE
        if self._type is None:  # this is refused unless the default type is quorum
            with contextlib.suppress(PreconditionFailed, AccessRefused):
                channel.declare_queue(name, arguments=common | for_quorum)
                return True
        try:
            arguments = common | for_quorum if self._type == "quorum" else common
            channel.declare_queue(name, arguments=arguments)
        except (PreconditionFailed, AccessRefused) as refusal:
            try:
                channel.declare_queue(name, passive=True)
            except NotFound:
                raise refusal from None
            return False
        return True

    def set_aside(
        self,
        channel: ParkingChannel,
        message: Message,
        error: BaseException | str,
        attempt: int,
        *,
        final: bool = False,
    ) -> str:
        """Copy the message, with its failure, to a retry queue or the dead queue, and name that.

        The broker has confirmed the copy when this returns. `final` skips the retries.
        """
        queue = self.dead_queue if final else self.queue_after(attempt)
        origin = {
            ORIGINAL_QUEUE: self.queue,
            ORIGINAL_EXCHANGE: message.exchange,
            ORIGINAL_ROUTING_KEY: message.routing_key,
        }
        # A message that has failed before keeps its first origin.
        headers = {name: value for name, value in origin.items() if name not in message.headers} | {
            FAILED_ATTEMPTS: attempt,
            FAILED_AT: datetime.now(timezone.utc).replace(microsecond=0),
            ERROR: error if isinstance(error, str) else describe(error),
        }
        if queue != self.dead_queue:
            headers[RETRY_ROUTE] = [self.queue, message.exchange, message.routing_key]
        # The message's own headers may leave no room for the traceback, or for any of ours.
        if queue == self.dead_queue and not isinstance(error, str):
            with contextlib.suppress(EncodeError):
                return self._copy(channel, message, queue, headers | {TRACEBACK: _trace(error)})
        try:
            return self._copy(channel, message, queue, headers)
        except EncodeError:  # and without a count it cannot be retried
            return self._copy(channel, message, self.dead_queue, {})

    def _copy(
        self, channel: ParkingChannel, message: Message, queue: str, headers: dict[str, Any]
    ) -> str:
        try:
            channel.publish_copy(message, "", queue, headers=headers, drop_headers=FAILURE_HEADERS)
        except Unroutable:
            self.declare(channel, queue)
            channel.publish_copy(message, "", queue, headers=headers, drop_headers=FAILURE_HEADERS)
        return queue


def failed_attempts(message: Message) -> int:
    count = message.headers.get(FAILED_ATTEMPTS)
    return count if isinstance(count, int) and 0 <= count < 2**31 else 0


def retry_route(message: Message, queue: str) -> tuple[str, str] | None:
    """The exchange and routing key of a message that has come back from a retry of that queue."""
    if message._header.find(_RETRY_ROUTE_BYTES) >= 0:  # cheaper than decoding, and than `in`
        match message.headers.get(RETRY_ROUTE):
            case [name, str(exchange), str(key)] if name == queue:
                return exchange, key
    return None


def _trace(error: BaseException) -> str:
    """Causes first, as Python prints them. A long one keeps its end, where the failure is."""
    chain = []
    for each in causes(error):
        chain.append(each)
        if each.__suppress_context__ and each.__cause__ is None:  # `from None` may hide a secret
            break
    text = "\n\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(each.__traceback__))}"
        f"{describe(each)}"
        for each in reversed(chain)
    )
    return text.encode(errors="backslashreplace")[-_MAX_TRACEBACK_BYTES:].decode(errors="ignore")
