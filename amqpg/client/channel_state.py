"""All that one Channel holds in this process: its wire channels, and the work on them.

Publishes, declarations, gets and each consumer have separate wires, each opened on first need.
A refusal closes a wire, which loses its pending confirms and redelivers all that it held.

A wiring knows its Channel only weakly, and closes once that is collected. So whatever can start
more work (a subscription, a transaction, a fetched delivery) holds on to the Channel.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from amqpg.client.consuming.delivery import Intake
from amqpg.client.consuming.fetching import Getter
from amqpg.client.consuming.subscription import Subscription
from amqpg.client.message import Returned
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.publishing.publisher import Publisher
from amqpg.client.rpc import Caller
from amqpg.client.waiting import FOREVER, Expired
from amqpg.client.wire.channel import Line, Wire
from amqpg.codec.method import Method
from amqpg.errors import Closed, Error
from amqpg.net.hub import Signal, main_hub, seconds_until

if TYPE_CHECKING:
    from amqpg.client.channel import Channel
    from amqpg.client.connection_state import Lifetime

T = TypeVar("T")


class Wiring:
    def __init__(
        self,
        channel: Channel,
        lifetime: Lifetime,
        confirm: bool,
        on_return: Callable[[Returned], object] | None,
    ) -> None:
        self.channel = weakref.ref(channel, self._on_collected)
        self.lifetime = lifetime
        self.sockets = sockets = lifetime.sockets
        self.outcomes = Outcomes()
        republish = sockets.settings.republish_unconfirmed
        self.publisher = Publisher(sockets, self.outcomes, confirm, republish, on_return)
        #: Always confirms. Parking uses it, so that a refusal there harms no other publish.
        self.side_publisher = Publisher(sockets, self.outcomes, True, republish)
        self.copy_publisher = self.publisher if confirm else self.side_publisher
        self.caller = Caller(self)
        self.transactions: set[Publisher] = set()
        self.line = Line()
        self.getter = Getter(self)
        self.intakes: set[Intake] = set()
        self.subscriptions: set[Subscription] = set()
        #: From the start of a close: handlers are finishing, and may still use the channel.
        self.is_closing = False
        self.is_shut = False
        self.is_disowned = False
        self.closed = Signal()
        self._holds: set[Signal] = set()

    # From any thread

    def run(
        self,
        what: str,
        timeout: float | None,
        work: Callable[[float], T],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        def work_in_turn(deadline: float) -> T:
            for hold in list(self._holds):
                if not hold.wait(seconds_until(deadline)):
                    raise Expired
            self.check_open()
            return work(deadline)

        self.check_open()
        main_hub()  # a process that was patched since its first use gets greenlets as workers
        return self.sockets.run(what, timeout, work_in_turn, undo)

    def request(self, method: Method) -> Any:
        """Send a request that recovery need not know of."""

        def work(deadline: float) -> Any:
            return self.sockets.persist(
                lambda session: self.line.request(session, method, deadline), deadline
            )

        return self.run(method.NAME, None, work)

    def check_open(self, new_wire: Wire | None = None) -> None:
        if self.is_shut:
            if new_wire is not None:
                new_wire.close()
            raise Closed("the channel was closed")

    def is_in_handler(self) -> bool:
        return any(each.buffer.is_inside() for each in self.subscriptions.copy())

    def _on_collected(self, reference: object) -> None:
        """The collector may call this anywhere, so it takes no lock and never waits."""
        if not (self.is_closing or self.lifetime.is_closing):
            self.sockets.io.call_soon(self.sockets.io.spawn, self._close_unwanted)

    # On the I/O hub

    def _close_unwanted(self) -> None:
        # Nobody is waiting for this close, so each publish may take its own time, outage or not.
        self.flush(FOREVER)
        if self.outcomes.has_unseen:
            self.lifetime.left_behind.append(self.outcomes)
        self.close(monotonic() + self.sockets.settings.timeout)

    def enrol(self, subscription: Subscription) -> None:
        if self.is_closing or self.lifetime.is_closing:
            raise Closed("the channel was closed")
        if not subscription.is_stopping:
            self.subscriptions.add(subscription)
        if self.lifetime.is_stop_requested:  # asked last, so that a signal cannot slip between
            subscription.stop()

    def hold_requests(self) -> Callable[[], None]:
        """Make later requests wait until the result is called, so that they see a cancel done."""
        hold = Signal()
        self._holds.add(hold)

        def let_go() -> None:
            self._holds.discard(hold)
            hold.set()

        return let_go

    def flush(self, deadline: float) -> None:
        if not (self.publisher.flush(deadline) and self.side_publisher.flush(deadline)):
            raise Expired

    def begin_close(self) -> None:
        self.is_closing = True
        for subscription in list(self.subscriptions):
            subscription.stop()
        for publisher in self._publishers():
            publisher.stop_waiting()

    def await_consumers(self, deadline: float) -> bool:
        return all(each.finished.wait(seconds_until(deadline)) for each in list(self.subscriptions))

    def close(self, deadline: float) -> None:
        """Two closes may run side by side: each step does no harm twice."""
        self.begin_close()
        self.await_consumers(deadline)
        self.stop_publishers()
        for wire in self.shut(deadline):
            if wire.session.blocked is None:
                wire.released.wait(seconds_until(deadline))
        self.lifetime.wirings.discard(self)
        self.closed.set()

    def stop_publishers(self) -> None:
        for publisher in (self.publisher, self.side_publisher):
            publisher.stop_taking()

    def shut(self, deadline: float) -> list[Wire]:
        """Wait for the last confirms, then start to close every wire. Returns those to wait for."""
        self.publisher.flush(deadline)
        self.side_publisher.flush(deadline)
        self.publisher.await_returns(deadline)
        self.is_shut = True
        if self.subscriptions:
            message = "closing with handlers still running; the broker redelivers their messages"
            self.sockets.events.log(logging.INFO, message)
        wires = [intake.wire for intake in self.intakes]
        for wire in wires:
            wire.close()
        for publisher in self._publishers():
            if publisher.wire is not None:
                wires.append(publisher.wire)
            publisher.close()
        self.line.close()
        self.outcomes.callbacks.release()
        return wires

    def disown(self, error: Error) -> None:
        """In a forked child: drop the parent's work."""
        self.is_closing = self.is_shut = self.is_disowned = True
        self.outcomes.disown()
        for intake in self.intakes:
            intake.unsettled.clear()
        for subscription in self.subscriptions:
            subscription.disown()
        for publisher in self._publishers():
            publisher.outcomes.disown()
            publisher.disown(error)
        self.closed.set()

    def _publishers(self) -> list[Publisher]:
        return [self.publisher, self.side_publisher, self.caller, *self.transactions.copy()]
