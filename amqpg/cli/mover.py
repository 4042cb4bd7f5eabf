"""Moving one queue's messages into another, for `move` and `migrate`.

A message is acked only once its copy is confirmed. One that the destination refuses is held
unsettled, so that it is not fetched again, and goes back to its place at the end.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile

import amqpg
from amqpg.client.consuming.copies import DEATH_HEADERS, QUORUM_COUNTS

_WINDOW = 100
#: So many nacks in a row mean that the destination is full.
_MOST_NACKS = 100


class Mover:
    """`is_own_route(exchange, key)` says whether that is known to lead to the destination alone.

    `time_left(delivery)` is the milliseconds until it expires, if that is known.
    """

    def __init__(
        self,
        source: str,
        there: amqpg.Channel,
        destination: str,
        is_own_route: Callable[[str, str], bool] = lambda exchange, key: False,
        time_left: Callable[[amqpg.Delivery], int | None] = lambda delivery: None,
    ) -> None:
        self._is_own_route, self._time_left = is_own_route, time_left
        self._source = source
        self._there, self._destination = there, destination
        self._exchange: str | None = None
        self._open: deque[tuple[int, amqpg.Delivery, amqpg.Confirmation]] = deque()
        self._held: list[amqpg.Delivery] = []
        self._largest = -1
        #: Whether the destination lets our user give each `user_id` that has been tried.
        self._may_name: dict[str | None, bool] = {None: True}
        self._nacks = 0
        self._on_moved: Callable[[], object] = lambda: None
        self.moved = 0
        self.saw_expiration = False
        #: How many copies have their `user_id` in a header.
        self.without_user = 0
        #: One line for each message that stays behind.
        self.refused: list[str] = []
        #: What ended the move early.
        self.failure: BaseException | None = None

    def run(self, deliveries: Iterable[amqpg.Delivery], on_moved: Callable[[], object]) -> None:
        self._on_moved = on_moved
        try:
            for number, delivery in enumerate(deliveries, 1):
                self._move(number, delivery)
                if self.failure:
                    break
        except (amqpg.Error, KeyboardInterrupt) as error:
            self.failure = self.failure or error
        self._settle(0)
        for delivery in self._held:
            delivery.nack()

    def _move(self, number: int, delivery: amqpg.Delivery) -> None:
        # A size or a user that the broker refuses closes the channel, and leaves in doubt all that
        # was in flight. So a message goes alone unless one like it has been accepted.
        user = delivery.user_id
        is_untried = len(delivery.body) > self._largest or user not in self._may_name
        if is_untried:
            self._settle(0)
        if self.failure:
            self._held.append(delivery)
            return
        try:
            copy = self._send(delivery)
        except amqpg.EncodeError as error:
            self._leave(number, delivery, error)
            return
        if user not in self._may_name and "user_id" in str(_refusal(_outcome(copy))):
            self._may_name[user] = False
            copy = self._send(delivery)
        self._open.append((number, delivery, copy))
        self._settle(0 if is_untried else _WINDOW, alone=is_untried)

    def _send(self, delivery: amqpg.Delivery) -> amqpg.Confirmation:
        properties = delivery.exact_properties()
        headers = properties.headers or {}
        for name in QUORUM_COUNTS:
            headers.pop(name, None)
        if self._could_pass_for_a_cycle(delivery):
            for name in DEATH_HEADERS.keys() & headers.keys():
                headers[DEATH_HEADERS[name]] = headers.pop(name)
        if not self._may_name.get(properties.user_id, True):
            headers["x-original-user-id"], properties.user_id = properties.user_id, None
        for name in headers.keys() & {"CC", "BCC"}:  # the client checks that these are lists
            headers[name] = headers[name].decode()
        if headers:
            properties.headers = headers
        if (left := self._time_left(delivery)) is not None:
            properties.expiration = str(left)
        key = delivery.routing_key
        has_one_key = headers.keys().isdisjoint(["CC", "BCC"])
        if has_one_key and self._is_own_route(delivery.exchange, key):
            exchange = delivery.exchange
        else:
            exchange = "" if has_one_key and key == self._destination else self._way_in()
        return self._there.publish_exact_nowait(exchange, key, delivery.body, properties)

    def _could_pass_for_a_cycle(self, delivery: amqpg.Delivery) -> bool:
        """A broker drops a dead letter that is bound for a queue in which it has died before,
        unless a client has rejected it since. A new queue may dead-letter to any of those."""
        history = delivery.headers.get("x-death")
        if self._source == self._destination or not isinstance(history, list):
            return False
        deaths = (death for death in history if isinstance(death, dict))
        recent = takewhile(lambda death: death.get("reason") != "rejected", deaths)
        return any(death.get("queue") != self._destination for death in recent)

    def _way_in(self) -> str:
        """An exchange that leads to the destination alone, whatever the routing key.

        It lasts as long as that queue, since a consumer may publish to a message's exchange again,
        as Celery does to retry a task.
        """
        if self._exchange is None:
            name = _exchange_for(self._destination)
            try:
                self._there.declare_exchange(name, "fanout", auto_delete=True)
                self._there.bind_queue(self._destination, name, "")
            except amqpg.AccessRefused as error:
                need = f"it takes the exchange {name!r} to keep a message's routing key"
                raise amqpg.Error(f"{error}; {need}") from error
            self._exchange = name
        return self._exchange

    def _settle(self, leave: int, alone: bool = False) -> None:
        while len(self._open) > leave:
            number, delivery, copy = self._open[0]
            error = _outcome(copy)
            self._open.popleft()
            if error is None:
                self._finish(delivery)
            elif isinstance(error, amqpg.Nacked):
                self._leave(number, delivery, error)
                self._nacks += 1
                if self._nacks >= _MOST_NACKS:
                    self.failure = self.failure or error
            elif alone and (refusal := _refusal(error)):
                self._leave(number, delivery, refusal)
            elif isinstance(error, amqpg.EncodeError):
                self._leave(number, delivery, error)
            else:
                self._held.append(delivery)
                self.failure = self.failure or error

    def _finish(self, delivery: amqpg.Delivery) -> None:
        self._nacks = 0
        self.saw_expiration |= delivery.expiration is not None
        self._largest = max(self._largest, len(delivery.body))
        self.without_user += not self._may_name.setdefault(delivery.user_id, True)
        if delivery.ack():
            self.moved += 1
            self._on_moved()
        else:
            lost = amqpg.ConnectionLost("lost the source's broker; expect duplicates")
            self.failure = self.failure or lost

    def _leave(self, number: int, delivery: amqpg.Delivery, reason: BaseException) -> None:
        about = f"{len(delivery.body)} bytes, routing key {delivery.routing_key!r}"
        if delivery.message_id is not None:
            about += f", id {delivery.message_id!r}"
        self.refused.append(f"message {number} of {self._source!r} ({about}): {reason}")
        delivery.body = b""  # many large ones may be refused
        self._held.append(delivery)


def _exchange_for(queue: str) -> str:
    """It begins with the queue's name if it can, so that a permission by prefix covers both."""
    name = f"{queue}.amqpg-moved"
    if name.startswith("amq.") or len(name.encode(errors="surrogateescape")) > 255:
        return f"{hashlib.sha256(ascii(queue).encode()).hexdigest()[:16]}.amqpg-moved"
    return name


def _outcome(copy: amqpg.Confirmation) -> amqpg.Error | None:
    try:
        copy.wait()
    except amqpg.Error as error:
        return error
    return None


def _refusal(error: amqpg.Error | None) -> BaseException | None:
    """The broker's objection to the message itself, if that is why its publish failed."""
    cause = None if error is None else error.__cause__
    return cause if isinstance(cause, amqpg.PreconditionFailed) else None
