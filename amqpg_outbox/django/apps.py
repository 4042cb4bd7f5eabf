from __future__ import annotations

from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules

from amqpg_outbox.django import conf


class OutboxConfig(AppConfig):
    name = "amqpg_outbox.django"
    label = "amqpg_outbox"
    verbose_name = "Outbox"

    def ready(self) -> None:
        conf.current()  # so that a mistake in the settings shows at the start
        autodiscover_modules("subscribers")
