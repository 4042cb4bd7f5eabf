"""`amqpg serve`"""

from __future__ import annotations

import gc
import json
import logging
import signal
import time
from contextlib import closing, suppress
from typing import Any

import click

from amqpg.broker import Broker
from amqpg.broker.alarms import use_one_heap
from amqpg.cli import broker_options, systemd
from amqpg.cli.broker_options import option, was_given
from amqpg.cli.config import config_option
from amqpg.cli.descriptors import raise_descriptor_limit
from amqpg.cli.garbage import Collector
from amqpg.cli.log_writer import LogWriter
from amqpg.cli.terminal import log_to_stderr, on_stop_signal, printable, progress
from amqpg.errors import Error
from amqpg.net.hub import Signal, io_hub

log = logging.getLogger("amqpg.broker")

_LONG_RECOVERY = 1.0
_LONGEST_SLEEP = 10.0  # a signal that reaches another thread does not wake the main one
_SPARE_DESCRIPTORS = 4096  # beside one for each connection: the store's, and logins under way


@click.command()
@config_option
@broker_options.content_options
@option("--in-memory", is_flag=True, help="Write no file, and forget everything on stopping.")
@broker_options.settings_options
@broker_options.status_options
@broker_options.management_options
@broker_options.tls_options
@broker_options.hook_options
@option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="What to log to standard error.",
)
@option("--json", "as_json", is_flag=True, help="Write the ready line as JSON.")
def serve(in_memory: bool, log_level: str, as_json: bool, **flags: Any) -> None:
    """Run a broker until SIGTERM or Ctrl-C. SIGHUP reloads its certificates and definitions.

    It writes one line to standard output once clients can connect. Unless told otherwise it is
    durable in ./amqpg-data, listens on this machine only, and admits guest with password guest.

    \b
    Examples:
      amqpg serve --in-memory --port 0
      amqpg serve --data-dir /var/lib/amqpg --status-port 15672
      amqpg serve --host 0.0.0.0 --user app --password-file /run/secrets/amqp

    A SIZE is written like 4096, 500MB or 2GiB.
    """
    if in_memory and was_given("data_dir"):
        raise click.UsageError("--in-memory keeps no --data-dir; give one of the two")
    if flags["status_port"] is None and any(map(was_given, ["status_host", "status_names"])):
        raise click.UsageError("--status-host and --status-name need --status-port")
    if flags["management_port"] is None and was_given("management_host"):
        raise click.UsageError("--management-host needs --management-port")
    signals = _Signals()
    signal.signal(signal.SIGHUP, lambda *_: signals.ask_to_reload())
    use_one_heap()
    log_writer = LogWriter()
    click.get_current_context().call_on_close(log_writer.finish)
    log_to_stderr(log_level, log_writer)
    flags["users"] = broker_options.take_users(flags)
    flags["tls"] = broker_options.take_tls(flags)
    broker_options.check_settings(flags)
    flags["vhosts"] = ["/", *flags["vhosts"]]
    data_dir = flags.pop("data_dir")
    recovery = RecoveryProgress(signals.stop)
    broker = Broker(None if in_memory else data_dir, on_recovery=recovery.update, **flags)
    raise_descriptor_limit(broker.settings.max_connections + _SPARE_DESCRIPTORS)
    gc.freeze()  # the modules alone make a collection long
    if flags["authenticator"] is None and flags["authorizer"] is None:
        Collector(io_hub()).start()

    on_stop_signal(signals.ask_to_stop)
    with suppress(Stopped), closing(recovery), broker:
        recovery.close()
        click.echo(_ready_json(broker) if as_json else _ready_line(broker))
        systemd.notify("READY=1")
        while not signals.stop.is_set():
            if signals.await_reload():
                _reload(broker)
        systemd.notify("STOPPING=1")


class _Signals:
    """What the signal handlers ask of the main thread."""

    def __init__(self) -> None:
        self.stop = Signal()
        self._woken = Signal()
        self._reloads = False

    def ask_to_stop(self) -> None:
        self.stop.set()
        self._woken.set()

    def ask_to_reload(self) -> None:
        self._reloads = True
        self._woken.set()

    def await_reload(self) -> bool:
        """Wait for any signal, and say whether a reload is wanted."""
        self._woken.wait(_LONGEST_SLEEP)
        self._woken = Signal()
        if not self._reloads:
            return False
        self._reloads = False
        return True


def _reload(broker: Broker) -> None:
    systemd.notify_reloading()
    steps = {"certificates": broker.reload_certificates} if broker.tls_port else {}
    for what, reload in (steps | {"definitions": broker.reload_definitions}).items():
        try:
            reload()
        except (Error, OSError) as error:
            log.error("the %s were not reloaded: %s", what, error)
        else:
            log.info("reloaded the %s", what)
    systemd.notify("READY=1")


def _ready_line(broker: Broker) -> str:
    line = f"amqpg ready on {broker.url}"
    if broker.port is not None and broker.tls_port is not None:
        line += f" and {broker.tls_url}"
    line += " (in memory)" if broker.data_dir is None else f" (data in {broker.data_dir})"
    if broker.status_port is not None:
        line += f", status at {broker.status_url}"
    if broker.management_port is not None:
        line += f", management at {broker.management_url}"
    return printable(line)


def _ready_json(broker: Broker) -> str:
    return json.dumps(
        {
            "url": broker.url,
            "port": broker.port,
            "tls_url": broker.tls_url if broker.tls_port else None,
            "status_url": broker.status_url if broker.status_port else None,
            "management_url": broker.management_url if broker.management_port else None,
            "data_dir": broker.data_dir and str(broker.data_dir),
        }
    )


class Stopped(Exception):
    """A signal came during recovery, which reads for long before it writes anything."""


class RecoveryProgress:
    """A bar for a long recovery. A short one does not pay for importing it."""

    def __init__(self, stop: Signal) -> None:
        self._stop = stop
        self._show_at = time.monotonic() + _LONG_RECOVERY
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if self._stop.is_set():
            raise Stopped
        systemd.notify_still_starting()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() >= self._show_at:
            self._bar = progress("recovering", total, 0, initial=done, unit="B", unit_scale=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
