"""What `amqpg` and `amqpg-outbox` share: output, errors, exit codes and signals.

No name that a client chose can act on the terminal.
"""

from __future__ import annotations

import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

import click

from amqpg.errors import ConnectError, ConnectionLost, Error, URLError

F = TypeVar("F", bound=Callable[..., Any])

UNREACHABLE = 3
"""The exit code for a server that cannot be reached, refused the login, or was lost."""


class _URL(click.types.StringParamType):
    name = "url"
    envvar_list_splitter = "\0"  # The variable stays whole, where click would split it at spaces.


def _join(_: click.Context, __: click.Parameter, urls: tuple[str, ...]) -> str | None:
    if len(urls) > 1:
        from amqpg.client.url import parse_urls  # here, since `serve` needs none of the client

        for url in urls:  # Once joined, a piece of a URL could pass for the end of the one before.
            parse_urls(url)
    return ";".join(urls) if urls else None


def brokers_option(*names: str, **details: Any) -> Callable[[F], F]:
    """A flag that can be repeated. The command gets one text, as `Connection` takes it."""
    return click.option(
        *names, type=_URL(), multiple=True, callback=_join, show_envvar=True, **details
    )


def url_option(**details: Any) -> Callable[[F], F]:
    return brokers_option(
        "--url",
        "--amqp-url",
        "url",
        envvar="AMQP_URL",
        help="The broker; repeat the flag, or join URLs with ';', for several. Put one with a "
        "password in the variable, which other users cannot read.",
        **details,
    )


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def report(as_json: bool, data: object, *lines: str) -> None:
    """Write a result to standard output: `data` as JSON, or else the lines."""
    if as_json:
        click.echo(json.dumps(data, default=datetime.isoformat))
    else:
        for line in lines:
            click.echo(printable(line))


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
            return cls(message, UNREACHABLE)
        return cls(message, 2 if isinstance(cause, URLError) else 1)


class Commands(click.Group):
    """A group whose commands end with one line and an exit code, never with a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_as_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_as_one_line():
            return super().invoke(ctx)


@contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if error.message.startswith("Usage:"):  # a bare group shows its help this way
            raise
        raise Failure(error.format_message(), 2) from None
    except BrokenPipeError:  # click ends quietly, as tools in a pipeline do
        raise
    except (Error, OSError, KeyboardInterrupt) as error:
        raise Failure.of(error, str(error) or "interrupted") from None


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def log_to_stderr(level: str, handler: logging.Handler | None = None) -> None:
    handler = handler or logging.StreamHandler()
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
