"""Where a relay sends events."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from amqpg_outbox.event import Envelope


class Sink(Protocol):
    """Subclass this and write `publish`. It serves one relay, which makes one call at a time."""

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
