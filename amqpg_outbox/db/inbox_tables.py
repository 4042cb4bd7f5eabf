"""The inbox's tables, and the hashes stored in them. This is a format that users' data is in."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.schema import conv

from amqpg_outbox.db.tables import FIELD, TOKEN, define_table, lane_of

DEFAULT_NAME = "inbox"

# The states of a waiting event. Without one, it runs as soon as it is the first of its key.
RETRYING = "retrying"
PARKING = "parking"  # its copy has yet to reach the dead queue
PARKED = "parked"
RELEASED = "released"  # parked or discarded, and out of its lane; the row only stops duplicates

_BYTES = sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql", "mariadb")


def fingerprint_of(subscriber: str, tenant: str | None, event_id: str, type: str | None) -> str:
    """Only the type, which comes last, can hold a NUL, so different events join differently.

    Without a type, this is the fingerprint in the dedup rows that release 0.1.0 wrote.
    """
    parts = [subscriber, tenant or "", event_id] + ([] if type is None else [type])
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def scope_of(subscriber: str, queue: str) -> int:
    """Subscribers that share a name share their dedup rows, but each queue's events are its own."""
    return lane_of(f"{subscriber}\0{queue}")


def inbox_lane_of(scope: int, key: str | None, fingerprint: str) -> int:
    """The events of one lane run in order. An event with no key has a lane to itself."""
    return lane_of(f"{scope} {fingerprint}" if key is None else f"{scope}:{key!a}")


class InboxTables(NamedTuple):
    processed: sa.Table
    started: sa.Table
    waiting: sa.Table
    parts: sa.Table
    keys: sa.Table
    processes: sa.Table
    subscribers: sa.Table


def define_inbox(metadata: sa.MetaData, name: str) -> InboxTables:
    prefix = "" if name == DEFAULT_NAME else f"{name}_"  # these two tables are older than names
    processed = define_table(
        metadata,
        f"{prefix}processed_events",
        ["fingerprint"],
        *_identity_columns(),
        sa.Column("processed_ms", sa.BigInteger, nullable=False),
        sa.Index(conv(f"ix_{prefix}processed_events_age"), "subscriber", "processed_ms"),
    )
    started = define_table(
        metadata,
        f"{prefix}started_events",
        ["fingerprint"],
        *_identity_columns(),
        sa.Column("starts", sa.Integer, nullable=False),
        sa.Column("started_ms", sa.BigInteger, nullable=False),
    )
    waiting = define_table(
        metadata,
        f"{name}_waiting_events",
        ["fingerprint", "scope"],
        sa.Column("fingerprint", TOKEN),
        sa.Column("scope", sa.BigInteger, autoincrement=False),
        sa.Column("lane", sa.BigInteger),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("event_id", FIELD),
        sa.Column("event_key", FIELD),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("message", _BYTES),  # a large one is in the parts table
        sa.Column("state", sa.String(16)),
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("failed_ms", sa.BigInteger),  # the first failure
        sa.Column("error", sa.Text),
        sa.Column("ticket", TOKEN),  # its latest copy in a retry or dead queue carries this
        sa.Index(conv(f"ix_{name}_waiting_lane"), "lane", "position"),
        sa.Index(
            conv(f"ix_{name}_waiting_state"),
            "state",
            "failed_ms",
            postgresql_where=sa.text("state IS NOT NULL"),  # which spares nearly every row
        ),
    )
    parts = define_table(
        metadata,
        f"{name}_message_parts",
        ["fingerprint", "scope", "number"],
        sa.Column("fingerprint", TOKEN),
        sa.Column("scope", sa.BigInteger, autoincrement=False),
        sa.Column("number", sa.Integer, autoincrement=False),
        sa.Column("data", _BYTES, nullable=False),
    )
    keys = define_table(
        metadata,
        f"{name}_waiting_keys",
        ["lane"],
        sa.Column("lane", sa.BigInteger, autoincrement=False),
        sa.Column("scope", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),  # these two follow its first event
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("mark", sa.BigInteger, nullable=False),  # see db/marks.py
        sa.Column("process_id", TOKEN),
        sa.Column("claim", TOKEN),
        sa.Column("claimed_ms", sa.BigInteger),
        sa.Column("crashed_ms", sa.BigInteger),  # when it was taken from a dead process
        sa.Index(conv(f"ix_{name}_keys_due"), "scope", "due_ms", "position"),
    )
    processes = define_table(
        metadata,
        f"{name}_processes",
        ["id"],
        sa.Column("id", TOKEN),
        sa.Column("scope", sa.BigInteger, nullable=False),
        sa.Column("name", FIELD, nullable=False),
        sa.Column("expires_ms", sa.BigInteger, nullable=False),
    )
    subscribers = define_table(
        metadata,
        f"{name}_subscribers",
        ["scope"],
        sa.Column("scope", sa.BigInteger, autoincrement=False),
        sa.Column("name", FIELD, nullable=False),
        sa.Column("queue", FIELD, nullable=False),
        sa.Column("reader", TOKEN),
        sa.Column("election_ms", sa.BigInteger, nullable=False),  # the last try to become that
        sa.Column("position", sa.BigInteger, nullable=False),  # the last that it has given out
        sa.Column("caught_up_ms", sa.BigInteger, nullable=False),  # no older copy still waits
        sa.Column("dead", sa.BigInteger),  # how many messages the reader last saw in the dead queue
    )
    return InboxTables(processed, started, waiting, parts, keys, processes, subscribers)


def _identity_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("fingerprint", TOKEN),
        sa.Column("subscriber", FIELD, nullable=False),
        sa.Column("tenant", FIELD),
        sa.Column("event_id", FIELD, nullable=False),
    ]
