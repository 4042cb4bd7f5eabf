"""Long work tells a function how many more events it has finished."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[int], object]


def quietly(count: int) -> None:
    """The progress that nobody watches."""
