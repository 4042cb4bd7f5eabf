"""The arguments of queues, exchanges and consumers: their meaning, and when two are the same."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Any

from amqpg.broker.model.message import NO_TTL
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import ExchangeSpec, QueueSpec
from amqpg.codec.replies import Reply

DELAYED = "x-delayed-message"
UNLIMITED = 2**62
#: Ten years, as in RabbitMQ.
MAX_TTL = 315_360_000_000

_QUEUE_KEYS = (
    "x-expires",
    "x-message-ttl",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-overflow",
    "x-single-active-consumer",
    "x-delivery-limit",
)
#: RabbitMQ 4 takes these as no x-queue-type at all.
_NO_TYPE = ("", "undefined")
_CLASSIC_ONLY = ("x-max-priority", "x-queue-mode")
_QUORUM_ONLY = ("x-delivery-limit", "x-dead-letter-strategy", "x-quorum-initial-group-size")

_TYPE_NAMES: dict[type, str] = {
    bool: "bool",
    int: "signedint",
    float: "double",
    str: "longstr",
    bytes: "binary",
    list: "array",
    dict: "table",
    Decimal: "decimal",
    datetime: "timestamp",
    type(None): "void",
}


def type_name(value: Any) -> str:
    if type(value) is int and not -(2**31) <= value < 2**31:
        return "long"
    return _TYPE_NAMES.get(type(value), "timestamp")


class Arguments:
    """Reads a table's values, and refuses a wrong one by name."""

    def __init__(self, table: dict[str, Any], subject: str) -> None:
        self._table = table
        self._subject = subject

    def invalid(self, key: str, why: str) -> Refusal:
        text = f"invalid arg '{key}' for {self._subject}: {why}"
        return Refusal(Reply.PRECONDITION_FAILED, text)

    def typed(self, key: str, wanted: type) -> Any:
        """The value, or None if it is absent."""
        if key in self._table and type(self._table[key]) is not wanted:
            name = "integer" if wanted is int else _TYPE_NAMES[wanted]
            raise self.invalid(key, f"expected {name}, got {type_name(self._table[key])}")
        return self._table.get(key)

    def number(self, key: str, default: int, least: int = 0, most: int = 2**63 - 1) -> int:
        value: int | None = self.typed(key, int)
        if value is None:
            return default
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise self.invalid(key, f"expected {bound}, got {value}")
        return min(value, UNLIMITED)

    def choice(self, key: str, *choices: str) -> str:
        """One of `choices`; the first is the default."""
        value: str | None = self.typed(key, str)
        if value is not None and value not in choices:
            raise self.invalid(key, f"'{value}' is not supported; use {' or '.join(choices)}")
        return value or choices[0]

    def short_string(self, key: str) -> str | None:
        value: str | None = self.typed(key, str)
        if value is not None and len(value.encode("utf-8", "surrogateescape")) > 255:
            raise self.invalid(key, "expected at most 255 bytes")
        return value

    def exchange_name(self, key: str) -> str | None:
        if key in self._table and not isinstance(self._table[key], str):
            text = (
                f"invalid type '{type_name(self._table[key])}' for arg '{key}' in {self._subject}"
            )
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        return self.short_string(key)


@dataclass(frozen=True, slots=True)
class QueueOptions:
    quorum: bool
    message_ttl: int
    #: 0 for never.
    expires: int
    max_length: int
    max_bytes: int
    overflow: str
    max_priority: int
    dead_letter_exchange: str | None
    dead_letter_key: str | None
    single_active_consumer: bool
    delivery_limit: int
    #: Milliseconds, or 0 for the broker's own setting.
    consumer_timeout: int


def queue_options(spec: QueueSpec) -> QueueOptions:
    return _read_options(spec) if spec.arguments else _DEFAULT_OPTIONS


def _read_options(spec: QueueSpec) -> QueueOptions:
    subject = describe("queue", spec.name, spec.vhost)
    arguments = Arguments(spec.arguments, subject)
    untyped = spec.arguments.get("x-queue-type") in _NO_TYPE
    quorum = not untyped and arguments.choice("x-queue-type", "classic", "quorum") == "quorum"
    delivery_limit = arguments.number("x-delivery-limit", -1, least=-(2**63))
    timeout = spec.arguments.get("x-consumer-timeout")
    options = QueueOptions(
        quorum=quorum,
        expires=arguments.number("x-expires", 0, 1, MAX_TTL),
        message_ttl=arguments.number("x-message-ttl", NO_TTL, most=MAX_TTL),
        dead_letter_exchange=arguments.exchange_name("x-dead-letter-exchange"),
        dead_letter_key=arguments.short_string("x-dead-letter-routing-key"),
        max_length=arguments.number("x-max-length", UNLIMITED),
        max_bytes=arguments.number("x-max-length-bytes", UNLIMITED),
        max_priority=arguments.number("x-max-priority", 0, most=255),
        overflow=arguments.choice(
            "x-overflow", "drop-head", "reject-publish", "reject-publish-dlx"
        ),
        single_active_consumer=bool(arguments.typed("x-single-active-consumer", bool)),
        delivery_limit=UNLIMITED if delivery_limit < 0 else delivery_limit,
        consumer_timeout=min(timeout, MAX_TTL) if type(timeout) is int and timeout > 0 else 0,
    )
    # Checked, so that a typo shows before production does; and then ignored.
    arguments.number("x-queue-version", 1, 1, 2)
    arguments.choice("x-dead-letter-strategy", "at-most-once", "at-least-once")
    if options.dead_letter_key is not None and options.dead_letter_exchange is None:
        raise arguments.invalid("x-dead-letter-routing-key", "it needs x-dead-letter-exchange")
    for key in _CLASSIC_ONLY if options.quorum else _QUORUM_ONLY:
        if key in spec.arguments:
            raise wrong_queue_type(key, subject, options.quorum)
    if options.quorum:
        _check_quorum_flags(spec, subject)
    return options


#: Most queues have no arguments, and share these.
_DEFAULT_OPTIONS = _read_options(QueueSpec("", ""))


def with_default_type(spec: QueueSpec, default: str, existing: QueueSpec | None) -> QueueSpec:
    """Give a declaration its vhost's default type, if it names none and can have that one.

    A classic queue that is older than the default can still be declared as it always was.
    """
    if default != "quorum" or spec.arguments.get("x-queue-type", "") not in _NO_TYPE:
        return spec
    if not spec.survives_restart or spec.auto_delete or spec.name.startswith("amq.gen-"):
        return spec
    if existing is not None and existing.arguments.get("x-queue-type") != "quorum":
        return spec
    return replace(spec, arguments=spec.arguments | {"x-queue-type": "quorum"})


def wrong_queue_type(key: str, subject: str, quorum: bool) -> Refusal:
    kind = "quorum" if quorum else "classic"
    text = f"invalid arg '{key}' for {subject} of queue type rabbit_{kind}_queue"
    return Refusal(Reply.PRECONDITION_FAILED, text)


def _check_quorum_flags(spec: QueueSpec, subject: str) -> None:
    for wrong, name in (
        (spec.auto_delete, "auto-delete"),
        (spec.exclusive, "exclusive-owner"),
        (not spec.durable, "non-durable"),
    ):
        if wrong:
            raise Refusal(Reply.PRECONDITION_FAILED, f"invalid property '{name}' for {subject}")
    if spec.name.startswith("amq.gen-"):
        text = "Cannot declare a server-named queue for type rabbit_quorum_queue"
        raise Refusal(Reply.PRECONDITION_FAILED, text)


def check_same_queue(current: QueueSpec, received: QueueSpec) -> None:
    subject = describe("queue", current.name, current.vhost)
    flags = ("auto_delete",) if current.exclusive else ("durable", "auto_delete")
    _check_same_fields(current, received, flags, subject)
    keys: tuple[str, ...] = _QUEUE_KEYS
    if len({spec.arguments.get("x-queue-type") == "quorum" for spec in (current, received)}) > 1:
        keys += ("x-queue-type",)
    _check_same_arguments(current.arguments, received.arguments, keys, subject)


def check_same_exchange(current: ExchangeSpec, received: ExchangeSpec) -> None:
    subject = describe("exchange", current.name, current.vhost)
    _check_same_fields(current, received, ("type", "durable", "auto_delete", "internal"), subject)
    keys = ["alternate-exchange", *(["x-delayed-type"] if current.type == DELAYED else [])]
    _check_same_arguments(current.arguments, received.arguments, keys, subject)


def _check_same_fields(current: Any, received: Any, names: Collection[str], subject: str) -> None:
    for name in names:
        old, new = getattr(current, name), getattr(received, name)
        if old != new:
            raise _inequivalent(name, subject, _quote(new), _quote(old))


def _check_same_arguments(
    current: dict[str, Any], received: dict[str, Any], keys: Collection[str], subject: str
) -> None:
    def typed(table: dict[str, Any], key: str) -> str:
        if key not in table:
            return "none"
        return f"the value {_quote(table[key])} of type '{type_name(table[key])}'"

    for key in keys:
        if key in current and key in received and type(current[key]) is type(received[key]):
            if current[key] != received[key]:
                raise _inequivalent(key, subject, _quote(received[key]), _quote(current[key]))
        elif key in current or key in received:
            raise _inequivalent(key, subject, typed(received, key), typed(current, key))


def _quote(value: Any) -> str:
    return f"'{str(value).lower() if isinstance(value, bool) else value}'"


def _inequivalent(key: str, subject: str, received: str, current: str) -> Refusal:
    return Refusal(
        Reply.PRECONDITION_FAILED,
        f"inequivalent arg '{key}' for {subject}: received {received} but current is {current}",
    )
