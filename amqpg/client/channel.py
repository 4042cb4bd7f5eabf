"""The Channel: a stable handle that any number of greenlets and threads may share."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from amqpg.client import declarations
from amqpg.client.channel_state import ChannelState
from amqpg.client.closing import Phase
from amqpg.client.connection_state import ConnectionState, process
from amqpg.client.consuming.batches import Batches, subscribe
from amqpg.client.consuming.consumer import MOST_PREFETCH, Ack, Consumer
from amqpg.client.consuming.copies import copy_properties
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.fetching import Stream
from amqpg.client.consuming.on_error import OnErrorChoice
from amqpg.client.consuming.tie import Tie
from amqpg.client.message import Message, Returned
from amqpg.client.publishing.confirmation import Confirmation
from amqpg.client.publishing.encoding import NO_JSON, Body, PropertyArguments, encode_body
from amqpg.client.recovery.topology import Queue, freeze, name_of
from amqpg.client.settings import check_count, check_seconds
from amqpg.client.telemetry import instruments
from amqpg.client.transaction import Transaction
from amqpg.client.waiting import FOREVER
from amqpg.codec import methods
from amqpg.codec.properties import Properties
from amqpg.errors import Closed

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from amqpg.client.connection import Connection

_Table = Mapping[str, Any] | None
_STREAM_PREFETCH = 40
_DISCARDED = Phase.DISCARDED  # every publish looks at it, and an enum's attributes are slow


class Channel:
    """Made by `Connection.channel`. A `timeout=` is in seconds; by default, the Connection's."""

    __slots__ = (
        "connection",
        "_confirm",
        "_on_return",
        "_prefetch",
        "_owner",
        "_state",
        "__weakref__",
    )

    def __init__(
        self, connection: Connection, confirm: bool, on_return: Callable[[Returned], object] | None
    ) -> None:
        self.connection = connection
        self._confirm = confirm
        self._on_return = on_return
        self._prefetch: int | None = None
        self._owner: ConnectionState
        self._state: ChannelState | None = None

    # Publishing

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: Body = b"",
        *,
        json: Any = NO_JSON,
        persistent: bool = True,
        mandatory: bool = True,
        timeout: float | None = None,
        **properties: Unpack[PropertyArguments],
    ) -> None:
        """Return once the broker has confirmed, or raise a `PublishError` or `NotFound`."""
        data = encode_body(body, json, persistent, properties)
        publisher = self._live().publisher
        publisher.publish(exchange, routing_key, data, properties, mandatory, timeout, True)

    def publish_nowait(
        self,
        exchange: str,
        routing_key: str,
        body: Body = b"",
        *,
        json: Any = NO_JSON,
        persistent: bool = True,
        mandatory: bool = True,
        timeout: float | None = None,
        **properties: Unpack[PropertyArguments],
    ) -> Confirmation:
        """Buffer the message. This waits only for room, and raises `NotSent` if none comes."""
        data = encode_body(body, json, persistent, properties)
        publisher = self._live().publisher
        return publisher.publish(exchange, routing_key, data, properties, mandatory, timeout, False)

    def publish_copy(
        self,
        delivery: Message,
        exchange: str,
        routing_key: str,
        *,
        headers: _Table = None,
        drop_headers: Iterable[str] = (),
        timeout: float | None = None,
    ) -> None:
        """Publish a persistent copy, always confirmed and mandatory. It settles nothing.

        `expiration`, `user_id`, CC and the death headers move to `x-original-` headers. Then
        `drop_headers` are removed, and `headers` added.
        """
        properties = copy_properties(delivery, headers, drop_headers)
        publisher, body = self._live().copy_publisher, bytes(delivery.body)
        publisher.publish(exchange, routing_key, body, properties, True, timeout, True)

    def publish_copy_nowait(
        self,
        delivery: Message,
        exchange: str,
        routing_key: str,
        *,
        headers: _Table = None,
        drop_headers: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Confirmation:
        properties = copy_properties(delivery, headers, drop_headers)
        publisher, body = self._live().copy_publisher, bytes(delivery.body)
        return publisher.publish(exchange, routing_key, body, properties, True, timeout, False)

    def publish_exact_nowait(
        self, exchange: str, routing_key: str, body: bytes, properties: Properties
    ) -> Confirmation:
        """Publish with these properties and no default, always confirmed and mandatory."""
        keywords = {field.name: getattr(properties, field.name) for field in fields(properties)}
        publisher = self._live().copy_publisher
        return publisher.publish(exchange, routing_key, bytes(body), keywords, True, None, False)

    def wait_for_confirms(self, timeout: float | None = None) -> None:
        """Wait for every publish so far, and raise a failure that nobody has looked at."""
        state = self._live()
        deadline = monotonic() + state.context.services.settings.seconds(timeout)
        state.context.services.run("waiting for confirms", timeout, state.await_confirms)
        state.outcomes.callbacks.catch_up(deadline)
        if error := state.outcomes.take_unseen():
            raise error

    def transaction(self, timeout: float | None = None) -> Transaction:
        """`with channel.transaction() as tx:` publishes all or nothing."""
        return Transaction(self._live().context, timeout)

    def call(
        self,
        exchange: str,
        routing_key: str,
        body: Body = b"",
        *,
        json: Any = NO_JSON,
        persistent: bool = False,
        timeout: float | None = None,
        **properties: Unpack[PropertyArguments],
    ) -> Delivery:
        """Publish a request, which expires with `timeout`, and return its reply."""
        data = encode_body(body, json, persistent, properties)
        return self._live().caller.call(exchange, routing_key, data, properties, timeout)

    # Consuming

    def consume(
        self,
        queue: Queue | str,
        handler: Callable[[Delivery], object],
        *,
        concurrency: int = 10,
        prefetch: int | None = None,
        ack: Ack = "auto",
        key: Callable[[Delivery], Hashable] | None = None,
        on_error: OnErrorChoice = None,
        retry_delays: Sequence[float] = (),
        exclusive: bool = False,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> Consumer:
        """Subscribe, and return while workers call `handler` on each delivery.

        Deliveries for which `key` gives the same value, other than None, run in order. A handler
        that raises runs again after each of `retry_delays`, and then `on_error` applies.
        """
        methods.BasicConsume(queue=name_of(queue)).encode()
        consumer = Consumer(
            lambda: self._live().context,
            queue,
            handler,
            concurrency=concurrency,
            prefetch=self._prefetch if prefetch is None else prefetch,
            ack=ack,
            key=key,
            on_error=on_error,
            retry_delays=retry_delays,
            exclusive=exclusive,
            arguments=freeze(arguments),
        )
        consumer.start(timeout)
        return consumer

    def deliveries(
        self,
        queue: Queue | str,
        *,
        idle_timeout: float | None = None,
        prefetch: int | None = None,
        exclusive: bool = False,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> Generator[Delivery, None, None]:
        """Iterate over deliveries, which the caller settles, until none comes for `idle_timeout`.

        Leaving the loop early cancels the subscription, and requeues all that is not settled.
        """
        methods.BasicConsume(queue=name_of(queue)).encode()
        if prefetch is None:
            prefetch = self._prefetch or _STREAM_PREFETCH
        check_count(prefetch, "prefetch", MOST_PREFETCH)
        options = {"prefetch": prefetch, "exclusive": exclusive, "arguments": freeze(arguments)}
        idle = FOREVER if idle_timeout is None else check_seconds(idle_timeout, "idle_timeout")
        return Stream(self._live().context, queue, idle, **options).iterate(timeout)

    def batches(
        self,
        queue: Queue | str,
        *,
        prefetch: int,
        on_arrival: Callable[[], None],
        exclusive: bool = False,
        may_be_limited: bool = True,
    ) -> Batches:
        """Subscribe once, with no workers, spans or recovery. `on_arrival` must never wait."""
        check_count(prefetch, "prefetch", MOST_PREFETCH)
        context = self._live().context
        return subscribe(context, name_of(queue), prefetch, exclusive, on_arrival, may_be_limited)

    def traced(self, message: Message, queue: str) -> AbstractContextManager[object]:
        """Process a message from `batches`, perhaps stored since, in its producer's trace."""
        recording = instruments()
        if recording is None:
            return nullcontext()
        return recording.process(self._live().context.services.peer, queue, message)

    def tie(self, request_stop: Callable[[], None], is_in_handler: Callable[[], bool]) -> Tie:
        """Have other work stop as this channel's consumers do. Neither function may wait."""
        return Tie(self._live().context, request_stop, is_in_handler)

    def get(self, queue: Queue | str, *, timeout: float | None = None) -> Delivery | None:
        """Fetch one delivery, which the caller settles; None if the queue is empty."""
        return self._live().getter.get(queue, timeout)

    def qos(self, prefetch: int) -> None:
        """Set the `prefetch` of this channel's later consumers that do not give their own."""
        self._prefetch = check_count(prefetch, "prefetch", MOST_PREFETCH)

    # Topology, which the Connection restores after a drop

    def declare_exchange(
        self,
        name: str,
        type: str = "direct",
        *,
        durable: bool = True,
        auto_delete: bool = False,
        internal: bool = False,
        arguments: _Table = None,
        passive: bool = False,
        timeout: float | None = None,
    ) -> None:
        """With `passive`, only check that it exists."""
        method = methods.ExchangeDeclare(
            exchange=name,
            type=type,
            passive=passive,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=freeze(arguments),
        )
        declarations.send(self._live().context, method, name, timeout)

    def declare_queue(
        self,
        name: Queue | str = "",
        *,
        durable: bool | None = None,
        exclusive: bool | None = None,
        auto_delete: bool = False,
        arguments: _Table = None,
        passive: bool = False,
        timeout: float | None = None,
    ) -> Queue:
        """Without a name it is server-named and exclusive. Unless exclusive, it is durable.

        With `passive`, only check that it exists, and read its counts.
        """
        is_exclusive = name == "" if exclusive is None else exclusive
        method = methods.QueueDeclare(
            queue="" if name == "" and not passive else name_of(name),
            passive=passive,
            durable=not is_exclusive if durable is None else durable,
            exclusive=is_exclusive,
            auto_delete=auto_delete,
            arguments=freeze(arguments),
        )
        return cast(Queue, declarations.send(self._live().context, method, name, timeout))

    def delete_exchange(
        self, name: str, *, if_unused: bool = False, timeout: float | None = None
    ) -> None:
        method = methods.ExchangeDelete(exchange=name, if_unused=if_unused)
        declarations.send(self._live().context, method, name, timeout)

    def delete_queue(
        self,
        queue: Queue | str,
        *,
        if_unused: bool = False,
        if_empty: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Return how many messages went with it."""
        method = methods.QueueDelete(queue=name_of(queue), if_unused=if_unused, if_empty=if_empty)
        return int(declarations.send(self._live().context, method, queue, timeout))

    def purge_queue(self, queue: Queue | str, *, timeout: float | None = None) -> int:
        """Drop the messages that no consumer holds, and return how many."""
        method = methods.QueuePurge(queue=name_of(queue))
        return int(declarations.send(self._live().context, method, queue, timeout))

    def bind_queue(
        self,
        queue: Queue | str,
        exchange: str,
        routing_key: str = "",
        *,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> None:
        method = methods.QueueBind(
            name_of(queue), exchange, routing_key, arguments=freeze(arguments)
        )
        declarations.send(self._live().context, method, queue, timeout)

    def unbind_queue(
        self,
        queue: Queue | str,
        exchange: str,
        routing_key: str = "",
        *,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> None:
        method = methods.QueueUnbind(
            name_of(queue), exchange, routing_key, arguments=freeze(arguments)
        )
        declarations.send(self._live().context, method, queue, timeout)

    def bind_exchange(
        self,
        destination: str,
        source: str,
        routing_key: str = "",
        *,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> None:
        method = methods.ExchangeBind(destination, source, routing_key, arguments=freeze(arguments))
        declarations.send(self._live().context, method, destination, timeout)

    def unbind_exchange(
        self,
        destination: str,
        source: str,
        routing_key: str = "",
        *,
        arguments: _Table = None,
        timeout: float | None = None,
    ) -> None:
        method = methods.ExchangeUnbind(
            destination, source, routing_key, arguments=freeze(arguments)
        )
        declarations.send(self._live().context, method, destination, timeout)

    # Closing

    @property
    def is_closed(self) -> bool:
        state = self._state
        if state is None or state.connection_closing.phase is _DISCARDED:
            return self.connection.is_closed
        return self.connection.is_closed or state.closing.phase >= Phase.DRAINING

    def close(self, timeout: float | None = None) -> None:
        """Cancel the consumers, wait for running handlers and pending confirms, and close.

        Raises a publish failure that nobody has looked at. Called from a handler, it returns at
        once, and the close follows when the handler has returned.
        """
        try:
            state = self._live()
        except Closed:
            return
        if error := self._owner.close(state.context.services.settings.seconds(timeout), state):
            raise error

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _live(self) -> ChannelState:
        """Its state in this process, which is made at first use."""
        state = self._state
        if state is None or state.connection_closing.phase is _DISCARDED:
            with process.lock:
                state = self._state
                if state is None or state.connection_closing.phase is _DISCARDED:
                    self._owner = owner = self.connection._live()
                    state = self._state = owner.add_channel(self, self._confirm, self._on_return)
        return state
