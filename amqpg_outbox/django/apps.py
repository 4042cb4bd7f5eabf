from __future__ import annotations

from typing import Any

from django.apps import AppConfig
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules

from amqpg_outbox.db import savepoints
from amqpg_outbox.django import conf


class OutboxConfig(AppConfig):
    name = "amqpg_outbox.django"
    label = "amqpg_outbox"
    verbose_name = "Outbox"

    def ready(self) -> None:
        conf.current()  # so that a mistake in the settings shows at the start
        connection_created.connect(_follow_savepoints)
        autodiscover_modules("subscribers")


def _follow_savepoints(connection: Any, **details: object) -> None:
    if connection.vendor == "mysql":
        savepoints.follow(connection.connection)
