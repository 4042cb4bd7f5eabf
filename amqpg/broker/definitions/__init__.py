"""RabbitMQ's definitions.json: reading it, declaring what it holds, and writing it."""

from amqpg.broker.definitions.declaring import declare, rehearse
from amqpg.broker.definitions.reading import Definitions, Source, read
from amqpg.broker.definitions.writing import export, export_lazily

__all__ = ["Definitions", "Source", "declare", "export", "export_lazily", "read", "rehearse"]
