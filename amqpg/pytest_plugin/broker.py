"""The broker that the `amqp_broker` fixture gives."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from amqpg import Signal
from amqpg.broker import Broker, QueuedMessage

T = TypeVar("T")

_INTERVAL = 0.005


class FixtureBroker(Broker):
    """A `Broker` that a test can also wait on."""

    def wait_for(self, condition: Callable[[], T], timeout: float = 10.0) -> T:
        """Call `condition` until it returns something true, and return that.

        It may assert as well. The test fails if `timeout` seconds pass first.
        """
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while True:
            is_last_try = time.monotonic() >= deadline
            try:
                if result := condition():
                    return result
            except AssertionError:
                if is_last_try:
                    raise
            if is_last_try:
                raise AssertionError(f"the condition is still {result!r} after {timeout:g} s")
            Signal().wait(_INTERVAL)  # unlike time.sleep, it lets greenlets run when unpatched

    def wait_for_messages(
        self, queue: str, count: int = 1, *, vhost: str = "/", timeout: float = 10.0
    ) -> list[QueuedMessage]:
        """Wait until `queue` exists and has at least `count` ready messages, then `peek`."""
        __tracebackhide__ = True

        def has_enough() -> bool:
            __tracebackhide__ = True
            ready = {q["name"]: q["ready"] for q in self.stats()["queues"] if q["vhost"] == vhost}
            if queue not in ready:
                raise AssertionError(f"there is no queue {queue!r}, only {sorted(ready)}")
            if ready[queue] < count:
                raise AssertionError(f"{queue!r} has {ready[queue]} ready messages, not {count}")
            return True

        self.wait_for(has_enough, timeout)
        return self.peek(queue, vhost)
