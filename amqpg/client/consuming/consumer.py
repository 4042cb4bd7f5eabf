"""A handler that workers run on each delivery of one queue."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal, cast

from greenlet import GreenletExit

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.on_error import FIRST_TRY, ErrorPolicy, OnErrorChoice, Try
from amqpg.client.consuming.subscribed_receiver import SubscribedReceiver
from amqpg.client.consuming.subscription import DeliveryBuffer, Subscription
from amqpg.client.recovery.topology import Queue
from amqpg.client.settings import check_count
from amqpg.client.telemetry import Operation, instruments
from amqpg.errors import ConnectionLost, Error
from amqpg.net.workers import KeyedWorkers, Workers
from amqpg.service import LONG_RUN, Health, Service

Ack = Literal["auto", "manual", "none"]
MOST_PREFETCH = 65535


class Consumer(Service):
    """Made by `Channel.consume`. It runs until it is cancelled, through any outage."""

    _subscription: Subscription

    def __init__(
        self,
        context: Callable[[], ChannelContext],
        queue: Queue | str,
        handler: Callable[[Delivery], object],
        *,
        concurrency: int,
        prefetch: int | None,
        ack: Ack,
        key: Callable[[Delivery], Hashable] | None,
        on_error: OnErrorChoice,
        retry_delays: Sequence[float],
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
        self._began: dict[Delivery, float] = {}  # for each running handler
        self._context = context
        self._new_workers: Callable[[], DeliveryBuffer] = (
            partial(Workers, self._work, size)
            if key is None
            else partial(KeyedWorkers, self._work, size, self._key_of)
        )
        self._new_subscription = partial(
            Subscription,
            queue=queue,
            prefetch=prefetch,
            no_ack=self._no_ack,
            exclusive=exclusive,
            arguments=arguments,
            consumer=self,
            in_order=size == 1 or key is not None,
            least_prefetch=size,
        )
        self._new_policy = partial(
            ErrorPolicy,
            choice=on_error,
            retry_delays=tuple(retry_delays),
            has_key=self._has_key,
            is_serial=concurrency == 1,
        )
        self._has_started = False

    def start(self, timeout: float | None = None) -> None:
        """Subscribe again, once it has stopped. `Channel.consume` returns it started."""
        if self._has_started and not self._subscription.closing.done.is_set():
            return
        context = self._context()
        subscription = self._new_subscription(context, buffer=self._new_workers())
        self._policy = self._new_policy(context, subscription)
        self._services, self._subscription = context.services, subscription
        self._has_started = True
        subscription.start(timeout)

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

    def health(self) -> Health:
        reasons, now = [], monotonic()
        if not self.is_active:
            reason = "it has stopped" if self._subscription.is_stopping else self.last_error
            reasons.append(f"not consuming from {self.queue!r}: {reason}")
        if (seconds := now - min(self._began.copy().values(), default=now)) >= LONG_RUN:
            reasons.append(f"a handler of {self.queue!r} has run for {seconds:.0f} s")
        return Health(tuple(reasons))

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

    def request_stop(self) -> None:
        self._subscription.ask_to_stop()

    def stop(self, timeout: float | None = None) -> bool:
        """Take no more, requeue unstarted deliveries, and wait for running handlers.

        Returns whether they finished in time. From one of those handlers it does not wait.
        """
        seconds = self._services.settings.seconds(timeout)
        subscription = self._subscription
        subscription.ask_to_stop()
        return not subscription.is_in_handler() and subscription.closing.done.wait(seconds)

    cancel = stop

    def __enter__(self) -> Consumer:
        return self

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

    def _has_key(self, delivery: Delivery) -> bool:
        try:
            return self._key is not None and self._key(delivery) is not None
        except Exception:
            return False

    def _work(self, delivery: Delivery) -> None:
        key_error = self._key_errors.pop(delivery, None) if self._key_errors else None
        if self._no_ack:
            cast(SubscribedReceiver, delivery._receiver).note_started(delivery)
        elif self._subscription.closing.phase or not delivery.is_pending:
            delivery.nack()
            return
        policy, telemetry = self._policy, instruments()
        this: Try | None = policy.first_try(delivery)
        while this is FIRST_TRY or (this is not None and policy.wait_in_place(delivery, this)):
            if telemetry is None:
                this = self._handle(delivery, key_error, None, this)
            else:
                with telemetry.process(self._services.peer, delivery.queue, delivery) as span:
                    this = self._handle(delivery, key_error, span, this)

    def _handle(
        self, delivery: Delivery, key_error: Exception | None, span: Operation | None, this: Try
    ) -> Try | None:
        """Run the handler once. Returns the next try, if that is to be made in this worker."""
        try:
            if key_error is not None:
                raise key_error
            self._began[delivery] = monotonic()
            try:
                result = self._handler(delivery)
            finally:
                del self._began[delivery]
            if result is not None:
                _check_result(result, self._acks or self._no_ack)
        except (GreenletExit, KeyboardInterrupt, SystemExit) as error:  # not the message's fault
            if isinstance(error, SystemExit):
                self._subscription.ask_to_stop()
            delivery.nack()
            raise
        except BaseException as error:  # gevent.Timeout is no Exception
            if span is not None:
                span.fail(error)
            return self._policy.apply(delivery, error, this)
        if self._acks:
            delivery.ack()
        return None


def _check_function(function: object, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function of one delivery, not {type(function).__name__}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(each) for test in lazy for each in (function, type(function).__call__)):
        raise TypeError(
            f"{name} must be a plain function: calling an async function or a generator runs "
            "none of it, so every message would be acked and lost"
        )


def _check_result(result: object, is_settled_by_return: bool) -> None:
    """A task or a future is under way, which will do if the program settles by itself."""
    if inspect.iscoroutine(result):
        result.close()  # or Python warns that it was never awaited
    elif not (
        inspect.isgenerator(result)
        or inspect.isasyncgen(result)
        or (is_settled_by_return and inspect.isawaitable(result))
    ):
        return
    raise TypeError(
        f"the handler returned a {type(result).__name__} object, so its work has not been done; "
        "do the work before returning, as with asyncio.run()"
    )
