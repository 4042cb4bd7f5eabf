"""Which handler gets an event, and as what type."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from amqpg_outbox import payloads
from amqpg_outbox.event import Event, check_field

Handler = Callable[..., object]
H = TypeVar("H", bound=Handler)

MAX_BATCH = 10_000
PLAIN_FUNCTION = "the handler must be a plain function of a session and an event"


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """A handler, and how it is to be called."""

    handler: Handler
    decode: payloads.Decoder
    batch: int | None
    transaction: bool
    takes_session: bool

    def call(self, session: object, events: Sequence[Event]) -> object:
        argument = list(events) if self.batch else events[0]
        return self.handler(session, argument) if self.takes_session else self.handler(argument)


class Router:
    """Handlers by the types of their events. Give it to a `Subscriber` in a handler's place.

    In a pattern, `*` stands for one word and `#` for any number. Where several match, the one with
    the most words spelled out wins, then the one with the fewest `#`, and then the first.
    """

    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        self.route_for = functools.lru_cache(1024)(self._find)

    @property
    def patterns(self) -> list[str]:
        return list(self._routes)

    @property
    def largest_batch(self) -> int:
        return max((route.batch or 1 for route in self._routes.values()), default=1)

    @property
    def is_transactional(self) -> bool:
        return all(route.transaction for route in self._routes.values())

    @property
    def has_transactions(self) -> bool:
        return any(route.transaction for route in self._routes.values())

    def on(
        self, *patterns: str, batch: int | None = None, transaction: bool = True
    ) -> Callable[[H], H]:
        """Register `handler(session, event)`. Annotate `event: Event[T]` to get a T as payload.

        With `batch`, it gets a list of up to that many events. With `transaction=False`, none is
        open when it is called, and it may leave the session out.
        """
        _check_patterns(patterns)

        def register(handler: H) -> H:
            self.add(patterns, handler, batch=batch, transaction=transaction)
            return handler

        return register

    def add(
        self,
        patterns: Sequence[str],
        handler: Handler,
        *,
        batch: int | None = None,
        transaction: bool = True,
    ) -> None:
        """`on`, without the decorator."""
        _check_patterns(patterns)
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise TypeError(PLAIN_FUNCTION)
        if batch is not None and not (type(batch) is int and 1 <= batch <= MAX_BATCH):
            raise ValueError(f"batch must be from 1 to {MAX_BATCH}, not {batch!r}")
        for pattern in patterns:
            if taken := self._routes.get(pattern):
                raise ValueError(
                    f"{pattern!r} has the handler {_name(taken.handler)} already; call both from "
                    "one handler, or give each a subscriber with a queue of its own"
                )
        parameters = _positional_parameters(handler)
        takes_session = len(parameters) != 1
        annotation = parameters[:2][-1].annotation if parameters else None
        decode = payloads.decoder_for(_payload_type(handler, annotation, batch is not None))
        route = Route(handler, decode, batch, transaction, takes_session)
        self._routes |= dict.fromkeys(patterns, route)
        self.route_for.cache_clear()

    def _find(self, type: str) -> Route | None:
        matching = [pattern for pattern in self._routes if matches(pattern, type)]
        return self._routes[min(matching, key=_vagueness)] if matching else None


def matches(pattern: str, type: str) -> bool:
    """As a topic exchange does, in time that grows with the product of their words."""
    words = type.split(".") if type else []
    ends = {0}  # how many words the pattern so far may have taken
    for part in pattern.split("."):
        if part == "#":
            ends = set(range(min(ends, default=len(words) + 1), len(words) + 1))
        else:
            ends = {n + 1 for n in ends if n < len(words) and part in ("*", words[n])}
    return len(words) in ends


def _vagueness(pattern: str) -> tuple[int, int]:
    parts = pattern.split(".")
    return -sum(part not in ("*", "#") for part in parts), parts.count("#")


def _check_patterns(patterns: Sequence[str]) -> None:
    if isinstance(patterns, str) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise TypeError('name the types of events, as in @router.on("order.created", "cart.#")')
    for pattern in patterns:
        check_field("a pattern", pattern)


def _positional_parameters(handler: Handler) -> list[inspect.Parameter]:
    """Empty if they are not known. A wrapper that takes only *args has those of what it wraps."""
    for follow_wrapped in (False, True):
        try:
            parameters = inspect.signature(handler, follow_wrapped=follow_wrapped).parameters
        except ValueError:  # written in C
            break
        if not any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            return [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return []


def _payload_type(handler: Handler, annotation: Any, is_batch: bool) -> Any:
    """Only the event's annotation is evaluated: the session's may be for the type checker alone."""
    function = inspect.unwrap(getattr(handler, "func", handler))
    if hasattr(handler, "__wrapped__") and (inner := _positional_parameters(function)):
        wrapped = inner[:2][-1].annotation  # the wrapper may supply or hide the session
        annotation = wrapped if annotation is inspect.Parameter.empty else annotation
    if annotation in (None, inspect.Parameter.empty):
        return Any
    names = getattr(function, "__globals__", None) or getattr(
        inspect.getmodule(function), "__dict__", {}
    )

    def carrier() -> None: ...

    carrier.__annotations__ = {"event": annotation}
    try:
        hint = typing.get_type_hints(carrier, {"Event": Event, **names})["event"]
    except Exception as error:  # an annotation may be any text
        if "Event[" not in str(annotation):
            return Any
        raise TypeError(
            f"cannot decode the payloads of {_name(handler)}: {error}; define or import that at "
            "the top level of its module, before the handler"
        ) from None
    if typing.get_origin(hint) in (list, Sequence):
        if not is_batch:
            raise TypeError(f"{_name(handler)} takes a list of events, so it needs batch=")
        hint = (*typing.get_args(hint), Any)[0]
    elif is_batch and Event in (hint, typing.get_origin(hint)):
        raise TypeError(f"with batch=, {_name(handler)} gets a list of events")
    return typing.get_args(hint)[0] if typing.get_origin(hint) is Event else Any


def _name(handler: Handler) -> str:
    return getattr(handler, "__qualname__", type(handler).__name__)
