"""The life cycle that consumers, relays and subscribers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

#: Seconds after which a running handler counts as stuck.
LONG_RUN = 60.0

_S = TypeVar("_S", bound="Service")


@dataclass(frozen=True)
class Health:
    """What keeps a service from its work, one sentence for each reason."""

    reasons: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.reasons


class Service(ABC):
    """Work that runs beside the application, through any outage, until it is told to stop."""

    __slots__ = ()

    @abstractmethod
    def start(self) -> None:
        """Begin to work in the background. A service that has stopped may start again."""

    @abstractmethod
    def request_stop(self) -> None:
        """Begin to stop, without waiting. A signal handler may call this."""

    @abstractmethod
    def stop(self, timeout: float = 30.0) -> bool:
        """Finish the work in hand, and give back the rest. False if that took too long."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it has stopped. False if `timeout` seconds pass first."""

    @abstractmethod
    def health(self) -> Health:
        """How it is right now. This never waits."""

    def __enter__(self: _S) -> _S:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
