"""The services that the parts of one Channel share.

The context knows its Channel only weakly, so that a Channel that nothing refers to can close.
Whatever can start more work (a subscription, a transaction, a fetched delivery) holds on to it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from amqpg.client.closing import Closing, Phase
from amqpg.client.publishing.publisher import Publisher
from amqpg.client.recovery.services import ConnectionServices
from amqpg.client.waiting import Expired
from amqpg.client.wire.channel import RequestChannel, WireChannel
from amqpg.client.wire.connection import WireConnection
from amqpg.codec.method import Method
from amqpg.errors import Closed
from amqpg.net.hub import Signal, main_hub, seconds_until

T = TypeVar("T")


class ChannelHandle(Protocol):
    def publish(self, *args: Any, **options: Any) -> None: ...


class OpenSubscription(Protocol):
    closing: Closing

    def is_in_handler(self) -> bool: ...
    def ask_to_stop(self) -> None: ...
    def stop(self) -> None: ...
    def abandon(self) -> None: ...


class OpenReceiver(Protocol):
    wire: WireChannel
    unsettled: dict[int, bool]

    def close(self) -> None: ...


@dataclass(eq=False, repr=False)
class ChannelContext:
    services: ConnectionServices
    handle: Callable[[], ChannelHandle | None]
    closing: Closing
    #: Always confirms. Parking uses it, so that a refusal there harms no other publish.
    side_publisher: Publisher
    requests: RequestChannel = field(default_factory=RequestChannel)
    # Each of these enters itself while it is open, so that the channel's close reaches it.
    subscriptions: set[OpenSubscription] = field(default_factory=set)
    receivers: set[OpenReceiver] = field(default_factory=set)
    transactions: set[Publisher] = field(default_factory=set)
    #: Requests wait for these, so that they find the cancels that came before them done.
    pending_cancels: set[Signal] = field(default_factory=set)

    def run(
        self,
        what: str,
        timeout: float | None,
        work: Callable[[float], T],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """From any thread: `ConnectionServices.run`, as long as the channel is open."""
        self.check_open()
        main_hub()  # a process that was patched since its first use gets greenlets as workers
        return self.services.run(what, timeout, partial(self._run_after_cancels, work), undo)

    def _run_after_cancels(self, work: Callable[[float], T], deadline: float) -> T:
        if not all(each.wait(seconds_until(deadline)) for each in list(self.pending_cancels)):
            raise Expired
        self.check_open()
        return work(deadline)

    def request(self, method: Method) -> Any:
        """From any thread: send a request that recovery need not know of."""

        def send(connection: WireConnection, deadline: float) -> Any:
            return self.requests.request(connection, method, deadline)

        return self.run(method.NAME, None, partial(self.services.repeat, send))

    def check_open(self) -> None:
        if self.closing.phase >= Phase.CLOSED:
            raise Closed("the channel was closed")
