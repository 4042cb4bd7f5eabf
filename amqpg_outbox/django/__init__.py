"""The outbox as a Django app. It needs the extra `amqpg[django]`."""

from amqpg_outbox.django.adding import outbox
from amqpg_outbox.django.handlers import subscribe
from amqpg_outbox.django.running import services

__all__ = ["outbox", "services", "subscribe"]
