"""A handler that workers run on each delivery of one queue."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any, Literal, cast

from greenlet import GreenletExit

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.on_error import ErrorPolicy, OnErrorChoice
from amqpg.client.consuming.subscription import DeliveryBuffer, SubscribedReceiver, Subscription
from amqpg.client.recovery.topology import Queue
from amqpg.client.settings import check_count
from amqpg.client.telemetry import Operation, instruments
from amqpg.client.workers import KeyedWorkers, Workers
from amqpg.errors import ConnectionLost, Error

Ack = Literal["auto", "manual", "none"]
MOST_PREFETCH = 65535


class Consumer:
    """Made by `Channel.consume`. It runs until it is cancelled, through any outage."""

    __slots__ = (
        "_handler",
        "_acks",
        "_no_ack",
        "_key",
        "_key_errors",
        "_services",
        "_subscription",
        "_policy",
        "__weakref__",
    )

    def __init__(
        self,
        context: ChannelContext,
        queue: Queue | str,
        handler: Callable[[Delivery], object],
        *,
        concurrency: int,
        prefetch: int | None,
        ack: Ack,
        key: Callable[[Delivery], Hashable] | None,
        on_error: OnErrorChoice,
        exclusive: bool,
        arguments: dict[str, Any],
    ) -> None:
        _check_function(handler, "handler")
        if key is not None:
            _check_function(key, "key")
        if ack not in ("auto", "manual", "none"):
            raise ValueError(f'ack must be "auto", "manual" or "none", not {ack!r}')
        check_count(concurrency, "concurrency", MOST_PREFETCH)
        if prefetch is None:
            prefetch = min(4 * concurrency, MOST_PREFETCH)
        size = min(concurrency, check_count(prefetch, "prefetch", MOST_PREFETCH))
        self._handler = handler
        self._acks = ack == "auto"
        self._no_ack = ack == "none"
        self._key = key
        self._key_errors: dict[Delivery, Exception] = {}
        self._services = context.services
        workers: DeliveryBuffer = (
            Workers(self._work, size)
            if key is None
            else KeyedWorkers(self._work, size, self._key_of)
        )
        self._subscription = Subscription(
            context,
            queue,
            workers,
            prefetch=prefetch,
            no_ack=self._no_ack,
            exclusive=exclusive,
            arguments=arguments,
            consumer=self,
        )
        self._policy = ErrorPolicy(context, self._subscription, on_error)

    @property
    def queue(self) -> str:
        """The queue's current name."""
        return self._subscription.queue.name

    @property
    def is_active(self) -> bool:
        """Whether it is subscribed right now."""
        return self._subscription.is_active

    @property
    def last_error(self) -> Error | None:
        """What last interrupted its subscription."""
        return self._subscription.last_error

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is cancelled and its handlers have returned; False after `timeout`.

        Raises `ConnectionLost` if it ended because the Connection gave up.
        """
        subscription = self._subscription
        if subscription.is_in_handler():
            raise RuntimeError("a handler cannot wait for its own consumer to finish")
        finished = subscription.closing.done.wait(timeout)
        if finished and subscription.failure is not None:
            raise ConnectionLost(*subscription.failure.args) from subscription.failure.__cause__
        return finished

    def cancel(self, timeout: float | None = None) -> bool:
        """Take no more, requeue unstarted deliveries, and wait for running handlers.

        Returns whether they finished in time. From one of those handlers it does not wait.
        """
        seconds = self._services.settings.seconds(timeout)
        subscription = self._subscription
        subscription.ask_to_stop()
        return not subscription.is_in_handler() and subscription.closing.done.wait(seconds)

    def __enter__(self) -> Consumer:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<Consumer of {self.queue!r}{'' if self.is_active else ', inactive'}>"

    def _key_of(self, delivery: Delivery) -> Hashable:
        assert self._key is not None
        try:
            key = self._key(delivery)
            hash(key)
        except Exception as error:  # it is the message's failure, as if the handler had raised
            self._key_errors[delivery] = error
            return None
        return key

    def _work(self, delivery: Delivery) -> None:
        key_error = self._key_errors.pop(delivery, None) if self._key_errors else None
        if self._no_ack:
            cast(SubscribedReceiver, delivery._receiver).note_started(delivery)
        elif self._subscription.closing.phase or not delivery.is_pending:
            delivery.nack()
            return
        telemetry = instruments()
        if telemetry is None:
            self._handle(delivery, key_error, None)
        else:
            with telemetry.process(self._services.peer, delivery.queue, delivery) as span:
                self._handle(delivery, key_error, span)

    def _handle(
        self, delivery: Delivery, key_error: Exception | None, span: Operation | None
    ) -> None:
        try:
            if key_error is not None:
                raise key_error
            self._handler(delivery)
        except (GreenletExit, KeyboardInterrupt, SystemExit) as error:  # not the message's fault
            if isinstance(error, SystemExit):
                self._subscription.ask_to_stop()
            delivery.nack()
            raise
        except BaseException as error:  # gevent.Timeout is no Exception
            if span is not None:
                span.fail(error)
            self._policy.apply(delivery, error)
        else:
            if self._acks:
                delivery.ack()


def _check_function(function: object, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function of one delivery, not {type(function).__name__}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(each) for test in lazy for each in (function, type(function).__call__)):
        raise TypeError(
            f"{name} must be a plain function: calling an async function or a generator runs "
            "none of it, so every message would be acked and lost"
        )
