"""Telling systemd how the broker is, for a unit of `Type=notify`."""

from __future__ import annotations

import logging
import os
import socket
import time

log = logging.getLogger("amqpg.broker")


def notify(state: str) -> None:
    """Send lines of sd_notify(3). Without systemd it does nothing."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(5)
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("cannot notify systemd at %r: %s", address, error)


def notify_reloading() -> None:
    notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")


def notify_still_starting() -> None:
    """A long recovery that makes progress must not be killed for the unit's start timeout."""
    notify("EXTEND_TIMEOUT_USEC=60000000")
