"""The log for what clients cause, which no client can flood."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from time import monotonic

_logger = logging.getLogger("amqpg.broker")

BURST = 50
LINES_PER_SECOND = 2


@dataclass
class _Allowance:
    lines: float
    as_of: float
    left_out: int = 0


class BoundedLog:
    """Each format string has an allowance of its own, so one kind of line cannot hide another."""

    def __init__(self) -> None:
        self._allowances: dict[str, _Allowance] = {}

    def info(self, text: str, *args: object) -> None:
        self._write(logging.INFO, text, args)

    def warning(self, text: str, *args: object) -> None:
        self._write(logging.WARNING, text, args)

    def error(self, text: str, *args: object, exc_info: bool = False) -> None:
        self._write(logging.ERROR, text, args, exc_info)

    def _write(
        self, level: int, text: str, args: tuple[object, ...], exc_info: bool = False
    ) -> None:
        if not _logger.isEnabledFor(level):
            return
        now = monotonic()
        allowance = self._allowances.setdefault(text, _Allowance(BURST, now))
        allowance.lines = min(BURST, allowance.lines + (now - allowance.as_of) * LINES_PER_SECOND)
        allowance.as_of = now
        if allowance.lines < 1:
            allowance.left_out += 1
            return
        allowance.lines -= 1
        if allowance.left_out:
            text += f" ({allowance.left_out} lines like this were left out)"
            allowance.left_out = 0
        elif allowance.lines < 1:
            text += " (lines like this come too fast, so some will be left out)"
        _logger.log(level, text, *args, exc_info=exc_info, stacklevel=3)
