"""RabbitMQ's definitions.json. `operations.loading` puts what is read into a broker.

- parsing, reading: from bytes to a document, and from that to definitions and specs
- entries, fields: one entry, of a file or of a request
- checking: whether the specs can be declared beside what exists, and the wording of errors
- writing: the export
"""

from amqpg.broker.definitions.parsing import parse
from amqpg.broker.definitions.reading import Definitions, Source, read
from amqpg.broker.definitions.writing import Sections, export

__all__ = ["Definitions", "Sections", "Source", "export", "parse", "read"]
