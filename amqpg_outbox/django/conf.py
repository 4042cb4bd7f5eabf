"""The setting AMQPG_OUTBOX, and the outbox and the inbox that it describes."""

from __future__ import annotations

import functools
from typing import Any

import sqlalchemy as sa
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

import amqpg
from amqpg_outbox.errors import SetupError
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.outbox import Outbox

_REQUIRED = ("AMQP_URL", "EXCHANGE")
_OPTIONS = ("CONNECTION", "OUTBOX", "INBOX", "RELAY", "SUBSCRIBERS")


class Conf:
    def __init__(self, given: dict[str, Any]) -> None:
        known = (*_REQUIRED, "DATABASES", *_OPTIONS)
        if unknown := [name for name in given if name not in known]:
            raise ImproperlyConfigured(
                f"AMQPG_OUTBOX has no setting {unknown[0]!r}; it has {', '.join(known)}"
            )
        if missing := [name for name in _REQUIRED if not given.get(name)]:
            raise ImproperlyConfigured(f"AMQPG_OUTBOX needs {' and '.join(missing)}")
        self.url: str = given["AMQP_URL"]
        self.exchange: str = given["EXCHANGE"]
        self.aliases: list[str] = list(given.get("DATABASES", ["default"]))
        if not self.aliases or not set(self.aliases) <= settings.DATABASES.keys():
            raise ImproperlyConfigured(
                "AMQPG_OUTBOX['DATABASES'] must be a list of some of "
                f"{', '.join(settings.DATABASES)}"
            )
        self.relay: dict[str, Any] = given.get("RELAY", {})
        self.subscribers: dict[str, dict[str, Any]] = given.get("SUBSCRIBERS", {})
        self.outbox = Outbox(sa.MetaData(), **given.get("OUTBOX", {}))
        self.inbox = Inbox(sa.MetaData(), **given.get("INBOX", {}))
        self.tables = [*self.outbox.tables, *self.inbox.tables]
        self._connection: dict[str, Any] = given.get("CONNECTION", {})

    def alias(self, using: str | None) -> str:
        if using is None:
            return self.aliases[0]
        if using not in self.aliases:
            raise SetupError(
                f"no relay serves the database {using!r}; add it to AMQPG_OUTBOX['DATABASES']"
            )
        return using

    def connect(self, **options: Any) -> amqpg.Connection:
        return amqpg.Connection(self.url, **self._connection | options)


@functools.cache
def current() -> Conf:
    return Conf(getattr(settings, "AMQPG_OUTBOX", {}))


@receiver(setting_changed)
def _forget(setting: str, **details: object) -> None:
    if setting == "AMQPG_OUTBOX":
        current.cache_clear()
