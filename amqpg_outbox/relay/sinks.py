"""Where a relay sends events: what any sink must do, and the one for an AMQP broker."""

from __future__ import annotations

import contextlib
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

import amqpg
from amqpg_outbox import message, telemetry
from amqpg_outbox.errors import Refused, Undeliverable
from amqpg_outbox.event import CORRELATION, Envelope, check_field
from amqpg_outbox.message import declare_topic_exchange

_Answer = amqpg.Error | None

_CONNECTING_SLICE = 0.25
_HEAD_START = 8  # messages, on which the broker works while the rest of a wide wave is encoded
_SLOWEST_LINK = 16 * 2**10  # bytes a second


class Sink(Protocol):
    """Subclass this and write `publish`. It serves one relay, which makes one call at a time.

    The relays of one outbox must have the same destination. That is the sink's class, unless the
    sink has an attribute `destination`: a text that is stored and logged, so with no secret in it.
    """

    def open(self) -> None:
        """Get ready, or raise. Called before the first publish, and again after each outage."""

    @abstractmethod
    def publish(self, envelopes: Sequence[Envelope]) -> Sequence[Exception | None]:
        """Send them all, wait until the fate of each is known, and return a verdict for each.

        No two of them have the same key, so they may go in any order, or side by side.

        | Verdict         | Meaning                             | The relay                       |
        | None            | safely stored                       | deletes it                      |
        | `Refused`       | something is wrong with this event  | tries it later, holding its key |
        | `Undeliverable` | nobody takes it                     | moves it to the dead table      |
        | other exception | an outage, which raising also means | pauses, and counts no attempt   |
        """

    def close(self) -> None:
        """Release what `open` took. The sink may be opened again."""


def destination_of(sink: Sink) -> str:
    """A subclass is taken to send where the sink that it refines does."""
    classes = [each for each in type(sink).__mro__ if hasattr(each, "publish") and each is not Sink]
    return str(getattr(sink, "destination", None) or f"a {(classes or [type(sink)])[-1].__name__}")


class ConnectionEnded(Exception):
    """The application has closed an `AmqpSink`'s connection, or had set it to give up by now."""


class AmqpSink(Sink):
    """Publishes persistent JSON to a topic exchange, which it declares if that is missing.

    A broker that has not answered within `timeout` seconds counts as an outage. A large event
    gets the time that it would need on a slow link on top.
    """

    def __init__(
        self, connection: amqpg.Connection, exchange: str, *, timeout: float = 10.0
    ) -> None:
        self._connection = connection
        self._exchange = check_field("exchange", exchange)
        self.destination = f"the exchange {exchange!r}"
        self._timeout = timeout
        self._channel: amqpg.Channel | None = None

    def open(self) -> None:
        declare_topic_exchange(self._open_channel(), self._exchange, self._timeout)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close(timeout=self._timeout)

    def publish(self, envelopes: Sequence[Envelope]) -> list[Exception | None]:
        answers = self._publish_together(envelopes)
        if answers.count(None) == len(answers):
            return [None] * len(answers)
        # A message that is too large, or has a forbidden routing key, makes the broker close the
        # channel on all that were in flight. Only sending them singly shows which one it was.
        verdicts = [_verdict(answer) for answer in answers]
        outage = None
        for index, answer in enumerate(answers):
            if answer is not None and _objection(answer) and len(envelopes) > 1:
                verdicts[index] = outage or _verdict(self._publish_together([envelopes[index]])[0])
                if not isinstance(verdicts[index], Refused | Undeliverable):
                    outage = verdicts[index]
        return verdicts

    @property
    def outage(self) -> amqpg.Error | None:
        """What keeps it from the broker, which a relay with nothing to send would not notice."""
        return None if self._connection.is_ready else self._connection.last_error

    def connecting(self) -> Iterator[None]:
        """Wait for the broker as `open` would, but yield now and then, so that a relay can stop."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self._connection.open(timeout=_CONNECTING_SLICE)
                return
            except (amqpg.Closed, amqpg.ConnectionLost) as error:
                raise ConnectionEnded from error
            except amqpg.Timeout as error:
                if time.monotonic() >= deadline:
                    why = self._connection.last_error or "it does not answer"
                    message = f"no connection to the broker after {self._timeout:g} s: {why}"
                    raise amqpg.Timeout(message) from error.__cause__
            yield

    def leave_mark(self, name: str | None = None) -> str | None:
        """Declare an exchange by which other relays know this broker. None if that is forbidden."""
        name = name or f"{self._exchange[:50]}.relays.{uuid.uuid4().hex}"
        try:
            self._open_channel().declare_exchange(
                name, "fanout", durable=False, internal=True, timeout=self._timeout
            )
        except amqpg.AccessRefused:
            return None
        return name

    def has_mark(self, name: str) -> bool:
        """True also for a user that is not allowed to look."""
        try:
            with contextlib.suppress(amqpg.AccessRefused):
                self._open_channel().declare_exchange(name, passive=True, timeout=self._timeout)
        except amqpg.NotFound:
            return False
        return True

    def remove_mark(self, name: str) -> None:
        with contextlib.suppress(amqpg.Error):  # one that stays does no harm
            self._open_channel().delete_exchange(name, timeout=min(self._timeout, 1.0))

    def _publish_together(self, envelopes: Sequence[Envelope]) -> list[_Answer]:
        channel = self._open_channel()
        largest = max([len(envelope.body) for envelope in envelopes], default=0)
        deadline = time.monotonic() + self._timeout + largest / _SLOWEST_LINK
        sent: list[amqpg.Confirmation | amqpg.Error] = []
        for number, envelope in enumerate(envelopes):
            if number == _HEAD_START and len(envelopes) > 4 * _HEAD_START:
                time.sleep(1e-9)  # for the hub to write; after sleep(0), it would not have yet
            try:
                if envelope.headers:
                    with telemetry.inside_trace(envelope):
                        sent.append(self._send(channel, envelope, deadline))
                else:
                    sent.append(self._send(channel, envelope, deadline))
            except amqpg.Error as error:
                sent.append(error)
        # The last is usually confirmed last, so waiting for it first takes a single wake-up.
        return [_await(confirmation) for confirmation in reversed(sent)][::-1]

    def _send(
        self, channel: amqpg.Channel, envelope: Envelope, deadline: float
    ) -> amqpg.Confirmation:
        id, type, body, _, _, created_at, headers = envelope
        left = deadline - time.monotonic()
        return channel.publish_nowait(
            self._exchange,
            type,
            body,
            message_id=id,
            correlation_id=headers.get(CORRELATION),
            type=type,
            timestamp=created_at,
            content_type="application/json",
            headers=message.headers_of(envelope) or None,
            timeout=left if left > 0 else 0.0,
        )

    def _open_channel(self) -> amqpg.Channel:
        if self._channel is None:
            self._channel = self._connection.channel()
        return self._channel


def _await(sent: amqpg.Confirmation | amqpg.Error) -> _Answer:
    if isinstance(sent, amqpg.Error):
        return sent
    try:
        sent.wait()
    except amqpg.Error as error:
        return error
    return None


def _objection(answer: _Answer) -> BaseException | None:
    """The broker's reason, if it closed the channel over some message."""
    cause = answer.__cause__ if isinstance(answer, amqpg.PublishError) else answer
    return cause if isinstance(cause, amqpg.PreconditionFailed | amqpg.AccessRefused) else None


def _verdict(answer: _Answer) -> Exception | None:
    if answer is None:
        return None
    if isinstance(answer, amqpg.Unroutable):
        return Undeliverable(str(answer))
    if isinstance(answer, amqpg.Nacked | amqpg.EncodeError) or _objection(answer):
        return Refused(str(_objection(answer) or answer))
    return answer
