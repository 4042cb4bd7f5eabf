"""The outbox's tables, and the hash stored in them. All of this is a format that users' data is in.

Only SQLAlchemy's own types appear, so that a migration from Alembic needs no import of ours.
Names and keys are matched by hash, so that no collation can merge two of them.
"""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.schema import conv

from amqpg_outbox.errors import SetupError
from amqpg_outbox.event import MAX_FIELD_BYTES

LANES = 2**63
SHARDS = 64
LANES_PER_SHARD = LANES // SHARDS

FIELD = sa.String(MAX_FIELD_BYTES)
TOKEN = sa.String(32)
_LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}

# The columns that make up an event, whether it is scheduled, pending or dead.
CONTENT = (
    "lane",
    "event_id",
    "event_type",
    "event_key",
    "tenant",
    "payload",
    "headers",
    "created_ms",
)


def lane_of(key: str) -> int:
    """Events in one lane are published in order. A shard is a range of lanes."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big") >> 1


class OutboxTables(NamedTuple):
    events: sa.Table
    dead: sa.Table
    relays: sa.Table
    shards: sa.Table
    destination: sa.Table
    scheduled: sa.Table


def define_outbox(metadata: sa.MetaData, name: str) -> OutboxTables:
    events = define_table(
        metadata,
        f"{name}_events",
        ["id"],
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True),
        *_content_columns(),
        sa.Column("attempts", sa.Integer, nullable=False, default=0),
        sa.Column("retry_ms", sa.BigInteger),
        sa.Column("last_error", sa.Text),
        sa.Index(conv(f"ix_{name}_events_lane"), "lane", "id"),
        # Otherwise SQLite reuses ids, and a relay that thaws would delete somebody else's event.
        sqlite_autoincrement=True,
    )
    dead = define_table(
        metadata,
        f"{name}_dead_events",
        ["id", "event_id"],  # the id it had among the events, which a restore can give out again
        sa.Column("id", sa.BigInteger, autoincrement=False),
        *_content_columns(),
        sa.Column("died_ms", sa.BigInteger, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
    )
    relays = define_table(
        metadata,
        f"{name}_relays",
        ["id"],
        sa.Column("id", TOKEN),
        sa.Column("name", FIELD, nullable=False),
        sa.Column("expires_ms", sa.BigInteger, nullable=False),
    )
    shards = define_table(
        metadata,
        f"{name}_shards",
        ["shard"],
        sa.Column("shard", sa.Integer, autoincrement=False),
        sa.Column("relay_id", TOKEN),
    )
    destination = define_table(
        metadata,
        f"{name}_destination",
        ["id"],
        sa.Column("id", sa.Integer, autoincrement=False),  # always 1
        sa.Column("token", TOKEN, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("mark", FIELD),
        sa.Column("relay", FIELD, nullable=False),
        sa.Column("expires_ms", sa.BigInteger, nullable=False),
    )
    scheduled = define_table(
        metadata,
        f"{name}_scheduled",
        ["id"],
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True),
        *_content_columns(),
        sa.Column("size", sa.BigInteger, nullable=False),  # the payload's, in characters
        sa.Column("due_ms", sa.BigInteger, nullable=False),
        sa.Index(conv(f"ix_{name}_scheduled_due"), "due_ms", "id"),
        sa.Index(conv(f"ix_{name}_scheduled_lane"), "lane", "due_ms", "id"),
        sa.Index(conv(f"ix_{name}_scheduled_event"), "event_id"),
        sqlite_autoincrement=True,
    )
    return OutboxTables(events, dead, relays, shards, destination, scheduled)


def _content_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("lane", sa.BigInteger, nullable=False),
        sa.Column("event_id", FIELD, nullable=False),
        sa.Column("event_type", FIELD, nullable=False),
        sa.Column("event_key", FIELD),
        sa.Column("tenant", FIELD),
        sa.Column("payload", _LONG_TEXT, nullable=False),  # JSON, kept as the text to be sent
        sa.Column("headers", sa.Text),  # a JSON object
        sa.Column("created_ms", sa.BigInteger, nullable=False),
    ]


def define_table(
    metadata: sa.MetaData, name: str, key: list[str], *parts: Any, **options: Any
) -> sa.Table:
    """An application factory may run twice on one MetaData, so an existing table is reused."""
    known = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    if known is not None:
        if not known.info.get("amqpg_outbox"):
            raise SetupError(
                f"the table {known.fullname} is not amqpg's; "
                "give the Outbox or the Inbox another name="
            )
        return known
    primary_key = sa.PrimaryKeyConstraint(*key, name=conv(f"pk_{name}"))
    info = {"amqpg_outbox": True}
    return sa.Table(name, metadata, *parts, primary_key, info=info, **_OPTIONS, **options)
