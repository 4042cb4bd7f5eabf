"""How long work that only reads the model lets its caller yield."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

#: Called often. It may yield, and the model may change meanwhile.
Pause = Callable[[], None]


def no_pause() -> None:
    """For a caller that must not yield."""


def paced(items: Iterable[T], pause: Pause) -> Iterator[T]:
    """The items as they are when the iteration begins, with a pause before each."""
    for item in list(items):
        pause()
        yield item
