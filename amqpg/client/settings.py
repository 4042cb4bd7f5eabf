"""What a Connection was told: where to dial, how long to wait, and whom to tell."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from amqpg.client.tls import TLS, check_tls
from amqpg.client.url import Address, parse_urls
from amqpg.errors import Error, URLError

if TYPE_CHECKING:
    from ssl import SSLContext

URLs: TypeAlias = str | Sequence[str] | Callable[[], str | Sequence[str]]

_LONGEST_TIME = 1e9
# Forked workers must not retry in step, and a program's seeded sequence is not ours to draw from.
_random = random.SystemRandom()


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """The pauses between tries: `initial` seconds, doubling up to `maximum`, less up to half.

    A try dials each URL once. After `attempts` failed tries in a row, the Connection gives up.
    """

    initial: float = 0.1
    maximum: float = 5.0
    attempts: int | None = None

    def __post_init__(self) -> None:
        check_seconds(self.initial, "initial")
        check_seconds(self.maximum, "maximum")
        if self.attempts is not None:
            check_count(self.attempts, "attempts", 2**63)

    def pause(self, failures: int) -> float:
        """How long to wait after that many failures in a row."""
        return min(self.maximum, self.initial * 2.0 ** min(failures, 64)) * _random.uniform(0.5, 1)

    def pauses(self) -> Iterator[float]:
        """The pause after each failure of one outage."""
        return map(self.pause, itertools.count())


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Connection`'s arguments, which it documents."""

    source: list[Address] | Callable[[], str | Sequence[str]]
    tls: TLS | SSLContext | None
    name: str | None
    heartbeat: int | None
    timeout: float
    connect_timeout: float
    exit_timeout: float
    reconnect: bool
    backoff: Backoff
    republish_unconfirmed: bool
    max_buffer: int
    io_thread: bool
    on_disconnect: Callable[[Error], object] | None
    on_reconnect: Callable[[], object] | None
    on_attempt_failed: Callable[[Error], object] | None
    on_give_up: Callable[[Error], object] | None
    on_blocked: Callable[[str], object] | None
    on_unblocked: Callable[[], object] | None
    on_consumer_error: Callable[..., object] | None

    def seconds(self, timeout: float | None) -> float:
        """A call's time-out, given its own `timeout=`."""
        return self.timeout if timeout is None else check_seconds(timeout, "timeout", zero=True)


def read_urls(urls: str | Sequence[str], tls: TLS | SSLContext | None) -> list[Address]:
    texts = urls if isinstance(urls, list | tuple) else [urls]
    addresses = [address for text in texts for address in parse_urls(text)]  # type: ignore[arg-type]
    if not addresses:
        raise URLError("the list of broker URLs is empty; give at least one")
    for address in addresses:
        check_tls(address, tls)
    return addresses


def check_seconds(value: float, name: str, *, zero: bool = False) -> float:
    if not isinstance(value, (int, float)) or not (value >= 0 if zero else value > 0):
        least = "0 or more" if zero else "above 0"
        raise ValueError(f"{name} must be a number of seconds, {least}, not {value!r}")
    return min(value, _LONGEST_TIME)


def check_count(value: int, name: str, most: int, *, least: int = 1) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value
