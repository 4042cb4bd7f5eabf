"""Which addresses to dial, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from amqpg.client.settings import Settings, read_urls
from amqpg.client.url import Address
from amqpg.errors import ConnectError, Error
from amqpg.net.hub import Signal, spawn_worker


def addresses_to_try(settings: Settings, last: Address | None) -> list[Address]:
    """Every address, starting from the one that worked last, so that both sockets meet there."""
    source = settings.source
    addresses = source if isinstance(source, list) else _ask(source, settings)
    endpoints = [str(address) for address in addresses]
    start = endpoints.index(str(last)) if str(last) in endpoints else 0
    return addresses[start:] + addresses[:start]


def _ask(function: Callable[[], str | Sequence[str]], settings: Settings) -> list[Address]:
    """The function is user code, and may block on a secret store, so a worker calls it."""
    answers: list[list[Address] | Error] = []
    answered = Signal()

    def ask() -> None:
        try:
            answers.append(read_urls(function(), settings.tls))
        except Error as error:
            answers.append(error)
        except Exception as error:
            # Its text may quote a secret, so only the traceback carries it.
            failure = ConnectError(f"the function that gives the URL raised {type(error).__name__}")
            failure.__cause__ = error
            answers.append(failure)
        answered.set()

    spawn_worker(ask)
    if not answered.wait(settings.connect_timeout):
        raise ConnectError(f"the function that gives the URL took {settings.connect_timeout:g} s")
    if isinstance(answers[0], Error):
        raise answers[0]
    return answers[0]
