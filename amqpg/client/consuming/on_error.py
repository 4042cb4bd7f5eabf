"""What becomes of a delivery whose handler raised: it is never lost, and never spins."""

from __future__ import annotations

import enum
import logging
import traceback
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming.copies import copy_properties
from amqpg.client.consuming.delivery import ACK, REJECT, REQUEUE, Delivery
from amqpg.client.consuming.subscription import Subscription
from amqpg.codec import methods
from amqpg.errors import ChannelError, EncodeError, Error, Unroutable
from amqpg.net.hub import INTERRUPTS

log = logging.getLogger("amqpg")

_PAUSE = 1.0
_LONGEST_ERROR = 500


class OnError(enum.Enum):
    """What to do with a delivery whose handler raised."""

    PARK = "park"
    """Copy it, with the error, to the durable queue `<queue>.dead`, and then ack it."""
    REJECT = "reject"
    """Have the broker dead-letter it, or drop it if the queue has no dead-letter exchange."""
    REQUEUE = "requeue"
    """Put it back; after a pause if it has been back before."""
    LEAVE = "leave"
    """Leave it unsettled, for the program to settle. It holds its place in the prefetch."""


OnErrorChoice: TypeAlias = OnError | Callable[[Delivery, BaseException], OnError | None] | None


class ErrorPolicy:
    """Runs in the handler's worker."""

    def __init__(
        self, context: ChannelContext, subscription: Subscription, choice: OnErrorChoice
    ) -> None:
        if not (choice is None or isinstance(choice, OnError) or callable(choice)):
            raise TypeError(f"on_error must be an OnError or a function, not {choice!r}")
        self._context = context
        self._subscription = subscription
        self._choice = choice

    def apply(self, delivery: Delivery, error: BaseException) -> None:
        log.error("the handler for queue %r raised on %r", delivery.queue, delivery, exc_info=error)
        choice = self._choose(delivery, error)
        receiver, no_ack = delivery._receiver, self._subscription.no_ack
        if choice is OnError.LEAVE or not (no_ack or receiver.unsettled.pop(delivery.tag, False)):
            return
        how = REQUEUE
        try:
            how = self._carry_out(choice, delivery, error)
        except Error as failure:
            if not no_ack and receiver.wire.error is not None:
                return
            fate = "it is lost, as it came with no ack" if no_ack else "it goes back to the queue"
            log.error("could not park %r, so %s: %s", delivery, fate, failure)
            self._pause(delivery)
        finally:
            if not no_ack:
                receiver.send(delivery.tag, how)

    def _choose(self, delivery: Delivery, error: BaseException) -> OnError | None:
        if not callable(self._choice):
            return self._choice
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

    def _carry_out(self, choice: OnError | None, delivery: Delivery, error: BaseException) -> int:
        if choice is OnError.REQUEUE:
            if delivery.redelivered:
                self._pause(delivery)
            return REQUEUE
        if choice is OnError.REJECT or (choice is None and self._broker_takes_over(delivery)):
            return REJECT
        self._park(delivery, error)
        return ACK

    def _broker_takes_over(self, delivery: Delivery) -> bool:
        entity = self._subscription.queue
        if entity.is_exclusive:  # its messages would die with the connection anyway
            return True
        exchange = entity.argument("x-dead-letter-exchange")
        if not isinstance(exchange, str) or self._subscription.no_ack:
            return False
        try:
            if exchange:
                self._context.request(methods.ExchangeDeclare(exchange=exchange, passive=True))
                return True
            # The default exchange always exists, but may lead nowhere, or straight back here.
            target = entity.argument("x-dead-letter-routing-key") or delivery.routing_key
            if target and target != entity.name:
                self._context.request(methods.QueueDeclare(queue=target, passive=True))
                return True
        except ChannelError:
            pass
        return False

    def _park(self, delivery: Delivery, error: BaseException) -> None:
        # Only the broker may make names that start with "amq.".
        queue = f"{delivery.queue.removeprefix('amq.')}.dead"
        try:
            self._publish(delivery, queue, _explain(delivery, error))
        except EncodeError:  # the message's own headers leave no room for ours
            self._publish(delivery, queue, {})

    def _publish(self, delivery: Delivery, queue: str, headers: dict[str, Any]) -> None:
        try:
            self._publish_once(delivery, queue, headers)
        except Unroutable:  # declaring only now leaves alone a queue that has other arguments
            self._context.request(methods.QueueDeclare(queue=queue, durable=True))
            self._publish_once(delivery, queue, headers)

    def _publish_once(self, delivery: Delivery, queue: str, headers: dict[str, Any]) -> None:
        wire = delivery._receiver.wire
        # Once the wire has closed the broker redelivers, and a copy would be a second message.
        is_wanted = None if self._subscription.no_ack else lambda: wire.error is None
        properties = copy_properties(delivery, headers, ())
        self._context.side_publisher.publish(
            "", queue, delivery.body, properties, True, None, True, is_wanted
        )

    def _pause(self, delivery: Delivery) -> None:
        subscription, wire = self._subscription, delivery._receiver.wire
        subscription.changed.wait(
            lambda: subscription.is_stopping or wire.error, monotonic() + _PAUSE
        )


def _explain(delivery: Delivery, error: BaseException) -> dict[str, Any]:
    text = "".join(traceback.format_exception_only(error)).strip()
    origin = {
        "x-original-queue": delivery.queue,
        "x-original-exchange": delivery.exchange,
        "x-original-routing-key": delivery.routing_key,
    }
    # A message that was parked before, and moved back, keeps its first origin.
    headers = {name: value for name, value in origin.items() if name not in delivery.headers}
    return headers | {
        "x-error": text.encode(errors="replace")[:_LONGEST_ERROR].decode(errors="ignore")
    }
