"""What becomes of a delivery whose handler raised: it is never lost, and never spins."""

from __future__ import annotations

import contextlib
import enum
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming import parking
from amqpg.client.consuming.copies import copy_properties
from amqpg.client.consuming.dead_letters import dead_letter_headers, restore_history
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.receiver import ACK, REJECT, REQUEUE
from amqpg.client.consuming.subscription import Subscription
from amqpg.client.message import Message
from amqpg.client.settings import Backoff
from amqpg.client.wire.channel import WireChannel
from amqpg.codec import methods
from amqpg.errors import (
    AccessRefused,
    ChannelError,
    Closed,
    ConnectError,
    ConnectionLost,
    EncodeError,
    Error,
    Nacked,
    NotFound,
    NotSent,
    Unconfirmed,
    Unroutable,
    causes,
)
from amqpg.net.hub import INTERRUPTS, seconds_until

log = logging.getLogger("amqpg")

_PAUSE = 1.0
_OUTAGE = Backoff()
_TRANSPORT_ERRORS = (ConnectError, ConnectionLost, Closed, NotSent, Unconfirmed, Nacked)
#: A refusal may have been for a neighbour's publish, or during a failover. This many are not.
_MOST_REFUSALS = 5
_MOST_REMEMBERED = 65535
_DELIVERY_COUNT = "x-delivery-count"


class OnError(enum.Enum):
    """What to do with a delivery whose handler raised."""

    PARK = "park"
    """Copy it, with the error, to the durable queue `<queue>.dead`, and then ack it."""
    REJECT = "reject"
    """Have the broker dead-letter it, or drop it if the queue has no dead-letter exchange."""
    REQUEUE = "requeue"
    """Try it again; after a pause if it has been tried before."""
    LEAVE = "leave"
    """Leave it unsettled, for the program to settle. It holds its place in the prefetch."""


OnErrorChoice: TypeAlias = OnError | Callable[[Delivery, BaseException], OnError | None] | None


class Try(NamedTuple):
    """One run of a handler on a delivery that its worker holds."""

    pause: float = 0.0
    #: The attempts that have failed in this worker. Those before them are in a header.
    failures: int = 0
    #: The runs that a transport error has cut short. They are not attempts.
    interruptions: int = 0
    #: How many of the latest of those were the broker's refusals.
    refusals: int = 0


FIRST_TRY = Try()


class ErrorPolicy:
    """Runs in the handler's worker."""

    def __init__(
        self,
        context: ChannelContext,
        subscription: Subscription,
        *,
        choice: OnErrorChoice,
        retry_delays: Sequence[float],
        has_key: Callable[[Delivery], bool],
        is_serial: bool,
    ) -> None:
        if not (choice is None or isinstance(choice, OnError) or callable(choice)):
            raise TypeError(f"on_error must be an OnError or a function, not {choice!r}")
        self._context = context
        self._subscription = subscription
        self._choice = choice
        self._delays = retry_delays
        self._has_key = has_key
        self._is_serial = is_serial
        #: For each message that went back while it waited in a worker: its failures, and when its
        #: next try is due. Or delays that add up to the broker's consumer timeout would never end.
        self._taken_back: dict[int, tuple[int, float]] = {}
        self._is_route_refused = False
        self._parking()  # which checks the delays

    def first_try(self, delivery: Delivery) -> Try:
        """Also undoes what a detour through other queues did to its route and its history."""
        restore_history(delivery)
        if route := parking.retry_route(delivery, delivery.queue):
            with contextlib.suppress(EncodeError):  # a publisher may put anything there
                delivery._reroute(*route)
        if not (self._taken_back and delivery.redelivered):
            return FIRST_TRY
        failures, due = self._taken_back.pop(_fingerprint(delivery), (0, 0.0))
        return Try(seconds_until(due), failures) if failures else FIRST_TRY

    def apply(self, delivery: Delivery, error: BaseException, this: Try) -> Try | None:
        """Settle the delivery, or return the try that is to follow in this worker."""
        log.error("the handler for queue %r raised on %r", delivery.queue, delivery, exc_info=error)
        subscription = self._subscription
        choice = self._ask(delivery, error)
        if choice is OnError.LEAVE or not (subscription.no_ack or delivery.is_pending):
            return None
        # The broker has forgotten a no-ack delivery, so at a stop it is parked and not given back.
        may_wait = not (subscription.no_ack and subscription.is_stopping)
        if choice is None and may_wait and (again := _after_outage(error, this)):
            return again
        attempt = this.failures + 1
        if parking.retry_route(delivery, delivery.queue):  # any other count is from elsewhere
            attempt += parking.failed_attempts(delivery)
        is_final = choice is not None or attempt > len(self._delays)
        if is_final and isinstance(self._choice, OnError):
            choice = self._choice
        if choice is OnError.LEAVE:
            return None
        if not is_final and may_wait and not self._suits_retry_queue(delivery):
            return Try(self._delays[attempt - 1], this.failures + 1)
        # A requeue would let the prefetched ones pass, and no-ack deliveries cannot go back.
        if choice is OnError.REQUEUE and (
            self._is_serial or subscription.no_ack or self._has_key(delivery)
        ):
            if may_wait and self._count_requeue(delivery):
                return Try(_PAUSE if delivery.redelivered else 0, this.failures + 1)
            choice = None if may_wait else OnError.PARK
        self._settle(delivery, error, choice, attempt, is_final)
        return None

    def wait_in_place(self, delivery: Delivery, this: Try) -> bool:
        """Whether that try is to be made, after its pause. If not, the delivery goes back."""
        due = monotonic() + this.pause
        try:
            self._pause(delivery, this.pause)
        except BaseException:
            delivery.nack()
            raise
        subscription = self._subscription
        if subscription.no_ack or (delivery.is_pending and not subscription.is_stopping):
            delivery.redelivered = True
            return True
        if this.failures:
            if len(self._taken_back) >= _MOST_REMEMBERED:  # other consumers have got them
                self._taken_back.clear()
            self._taken_back[_fingerprint(delivery)] = this.failures, due
        delivery.nack()
        return False

    def _suits_retry_queue(self, delivery: Delivery) -> bool:
        """One would outlive an exclusive queue, and let a key's later messages pass.

        And unless it is a quorum queue, it drops the copy if a full work queue refuses that.
        """
        queue = self._subscription.queue
        may_refuse = queue.argument("x-overflow") not in (None, "drop-head")
        may_drop = may_refuse and queue.argument("x-queue-type") != "quorum"
        return not (queue.is_exclusive or may_drop or self._has_key(delivery))

    def _count_requeue(self, delivery: Delivery) -> bool:
        """Count as a quorum queue would have. False if it would dead-letter the message now."""
        queue, headers = self._subscription.queue, delivery.headers
        count = headers.get(
            _DELIVERY_COUNT, 0 if queue.argument("x-queue-type") == "quorum" else None
        )
        if not isinstance(count, int):
            return True
        headers[_DELIVERY_COUNT] = count + 1
        limit = queue.argument("x-delivery-limit")
        is_over = isinstance(limit, int) and 0 <= limit <= count
        return not (is_over and queue.argument("x-dead-letter-exchange") is not None)

    def _ask(self, delivery: Delivery, error: BaseException) -> OnError | None:
        if not callable(self._choice):
            return None
        try:
            choice = self._choice(delivery, error)
            if not (choice is None or isinstance(choice, OnError)):
                raise TypeError(f"on_error must return an OnError or None, not {choice!r}")
        except INTERRUPTS:
            delivery.nack()
            raise
        except BaseException:
            log.exception("on_error for queue %r failed, so the default applies", delivery.queue)
            return None
        return choice

    def _settle(
        self,
        delivery: Delivery,
        error: BaseException,
        choice: OnError | None,
        attempt: int,
        is_final: bool,
    ) -> None:
        receiver, no_ack = delivery._receiver, self._subscription.no_ack
        if not (no_ack or receiver.unsettled.pop(delivery.tag, False)):
            return
        how = REQUEUE
        try:
            if choice is OnError.REQUEUE:
                self._pause(delivery, _PAUSE if delivery.redelivered else 0)
            elif choice is OnError.REJECT and not _has_lost_its_key(delivery):
                how = REJECT
            else:
                channel = _SideChannel(self._context, None if no_ack else receiver.wire)
                is_dead_letter = is_final and choice is not OnError.PARK
                needs_parking, then = (
                    self._hand_on(channel, delivery) if is_dead_letter else (True, ACK)
                )
                if needs_parking and choice is OnError.REJECT:  # a policy may give it a route
                    then = REJECT
                if needs_parking:
                    self._parking().set_aside(channel, delivery, error, attempt, final=is_final)
                how = then
        except Error as failure:
            if not no_ack and receiver.wire.error is not None:
                return
            fate = "it is lost, as it came with no ack" if no_ack else "it goes back to the queue"
            log.error("could not park %r, so %s: %s", delivery, fate, failure)
            self._pause(delivery, _PAUSE)
        finally:
            if not no_ack:
                receiver.send(delivery.tag, how)

    def _hand_on(self, channel: _SideChannel, delivery: Delivery) -> tuple[bool, int]:
        """Try the queue's dead-letter route. Returns whether to park, and then how to settle."""
        queue = self._subscription.queue
        exchange = queue.argument("x-dead-letter-exchange")
        fixed_key = queue.argument("x-dead-letter-routing-key")
        key = delivery.routing_key if fixed_key is None else fixed_key
        if self._is_route_refused:
            return True, REJECT
        then = ACK
        if isinstance(exchange, str) and (exchange or key != queue.name):
            headers = dead_letter_headers(delivery, keeps_route=fixed_key is None)
            try:
                channel.publish_copy(
                    delivery, exchange, key, headers=headers, drop_headers=[parking.RETRY_ROUTE]
                )
                return False, ACK
            except (NotFound, Nacked):
                pass
            except (Unroutable, EncodeError):
                # The broker may still manage: it knows the BCC keys, and has no limit on headers.
                # With a strategy, it would keep the message until it does.
                if queue.argument("x-dead-letter-strategy") != "at-least-once":
                    then = REJECT
            except Error as error:
                refusal = error.__cause__
                if not isinstance(refusal, AccessRefused):
                    raise
                # Only the broker may use this route. Each refusal costs the copies in flight too.
                self._is_route_refused = f"'{exchange or 'amq.default'}'" in refusal.reply_text
                return True, REJECT
        # An exclusive queue's messages die with the connection anyway.
        return (False, REJECT) if queue.is_exclusive else (True, then)

    def _parking(self) -> parking.Parking:
        queue = self._subscription.queue  # recovery may have renamed it
        return parking.Parking(queue.name, self._delays, queue.argument("x-queue-type"))

    def _pause(self, delivery: Delivery, seconds: float) -> None:
        subscription, wire = self._subscription, delivery._receiver.wire
        subscription.changed.wait(
            lambda: subscription.is_stopping or wire.error, monotonic() + seconds
        )


def _after_outage(error: BaseException, this: Try) -> Try | None:
    """The next try, if it was the way to the broker that failed the handler, not the message."""
    chain = list(causes(error))
    is_refusal = any(isinstance(each, ChannelError | Nacked) for each in chain)
    refusals = this.refusals + 1 if is_refusal else 0
    if refusals > _MOST_REFUSALS or not any(isinstance(each, _TRANSPORT_ERRORS) for each in chain):
        return None
    return Try(_OUTAGE.pause(this.interruptions), this.failures, this.interruptions + 1, refusals)


def _has_lost_its_key(delivery: Delivery) -> bool:
    """Back from a retry queue, the broker would dead-letter it under its queue's name."""
    is_retried = parking.retry_route(delivery, delivery.queue) is not None
    return is_retried and delivery.routing_key != delivery.queue


def _fingerprint(message: Message) -> int:
    """What a redelivery leaves as it was."""
    return hash((message.body, message.routing_key, message.message_id, message.correlation_id))


class _SideChannel(NamedTuple):
    """Parking's calls, made so that they disturb no other publish and leave recovery no record."""

    context: ChannelContext
    #: Once this has closed the broker redelivers, and a copy would be a second message.
    wire: WireChannel | None

    def declare_queue(
        self, name: str, *, arguments: Mapping[str, Any] | None = None, passive: bool = False
    ) -> None:
        table = dict(arguments or {})
        self.context.request(
            methods.QueueDeclare(queue=name, passive=passive, durable=True, arguments=table)
        )

    def publish_copy(
        self,
        delivery: Message,
        exchange: str,
        routing_key: str,
        *,
        headers: Mapping[str, Any] | None = None,
        drop_headers: Iterable[str] = (),
    ) -> None:
        properties = copy_properties(delivery, headers, drop_headers)
        self.context.side_publisher.publish(
            exchange, routing_key, delivery.body, properties, True, None, True, self._is_wanted
        )

    def _is_wanted(self) -> bool:
        return self.wire is None or self.wire.error is None
