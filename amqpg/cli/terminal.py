"""What commands write for people. No name that a client chose can act on the terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from amqpg.errors import ConnectError, ConnectionLost, URLError


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]

    @classmethod
    def of(cls, cause: BaseException, message: str) -> Failure:
        """One with the exit code that `cause` calls for."""
        kinds = (cause, cause.__cause__)  # a publish fails because its connection did
        if isinstance(cause, KeyboardInterrupt):
            return cls(message, 130)
        if any(isinstance(kind, ConnectError | ConnectionLost) for kind in kinds):
            return cls(message, 3)
        return cls(message, 2 if isinstance(cause, URLError) else 1)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


def progress(label: str, total: int | None, delay: float = 1.0, **options: Any) -> Any:
    """A tqdm bar on standard error, which appears once the work has taken `delay` seconds."""
    from tqdm import tqdm

    # In a log file every update stays, so there are fewer.
    interval = 0.1 if sys.stderr.isatty() else 1.0
    return tqdm(desc=label, total=total, delay=delay, mininterval=interval, **options)


@contextmanager
def reading_progress() -> Iterator[Callable[[int, int], None]]:
    """The `on_progress` for reading a data directory."""
    with progress("reading", None, unit="B", unit_scale=True) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
