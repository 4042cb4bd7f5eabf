"""Text that we store for operators to read: keys, ids and errors.

Nothing depends on its exact value, so what a database cannot hold is escaped. Otherwise one odd
character would fail the same statement for ever.
"""

from __future__ import annotations

import sqlalchemy as sa

from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.event import MAX_FIELD_BYTES

_HIGHEST = "amqpg_outbox.highest_character"
_ASCII, _UNICODE = 0x7F, 0x10FFFF
_POSTGRESQL_ENCODINGS = "SELECT current_setting('server_encoding'), pg_client_encoding()"
_MYSQL_ENCODINGS = "SELECT @@character_set_client, @@character_set_connection"
_HIGHEST_IN = {"UTF8": _UNICODE, "utf8mb4": _UNICODE, "utf8mb3": 0xFFFF, "utf8": 0xFFFF}


def storable(connection: sa.Connection, text: str) -> str:
    text = text.replace("\0", "\\x00").encode(errors="replace").decode()
    if text.isascii():
        return text
    highest = _highest_character(connection)
    return "".join(each if ord(each) <= highest else ascii(each)[1:-1] for each in text)


def storable_field(connection: sa.Connection, value: object) -> str | None:
    if type(value) is str and value.isascii() and "\0" not in value:
        return value[:MAX_FIELD_BYTES]
    return None if value is None else storable(connection, str(value))[:MAX_FIELD_BYTES]


def _highest_character(connection: sa.Connection) -> int:
    """Each connection is asked once."""
    if connection.dialect.name == "sqlite":
        return _UNICODE
    if _HIGHEST not in connection.info:
        asking = _MYSQL_ENCODINGS if connection.dialect.name in MYSQL else _POSTGRESQL_ENCODINGS
        encodings = connection.exec_driver_sql(asking).one()
        connection.info[_HIGHEST] = min(_HIGHEST_IN.get(each, _ASCII) for each in encodings)
    return int(connection.info[_HIGHEST])
