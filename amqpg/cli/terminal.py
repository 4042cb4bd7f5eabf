"""What commands write for people. No name that a client chose can act on the terminal."""

from __future__ import annotations

import logging
import sys
from typing import Any

import click


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


def progress(label: str, total: int | None, **options: Any) -> Any:
    """A tqdm bar on standard error, which appears once the work has taken a second."""
    from tqdm import tqdm

    # In a log file every update stays, so there are fewer.
    interval = 0.1 if sys.stderr.isatty() else 1.0
    return tqdm(desc=label, total=total, delay=1.0, mininterval=interval, **options)
