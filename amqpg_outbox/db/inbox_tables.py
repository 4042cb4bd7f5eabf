"""The inbox's tables, and the hashes stored in them. This is a format that users' data is in."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.schema import conv

from amqpg_outbox.db.tables import FIELD, TOKEN, define_table


def fingerprint_of(subscriber: str, tenant: str | None, event_id: str) -> str:
    """None of the three can be empty or hold a NUL, so different triples join differently."""
    joined = "\0".join((subscriber, tenant or "", event_id))
    return hashlib.sha256(joined.encode()).hexdigest()[:32]


class InboxTables(NamedTuple):
    processed: sa.Table
    started: sa.Table


def define_inbox(metadata: sa.MetaData) -> InboxTables:
    processed = define_table(
        metadata,
        "processed_events",
        ["fingerprint"],
        *_identity_columns(),
        sa.Column("processed_ms", sa.BigInteger, nullable=False),
        sa.Index(conv("ix_processed_events_age"), "subscriber", "processed_ms"),
    )
    started = define_table(
        metadata,
        "started_events",
        ["fingerprint"],
        *_identity_columns(),
        sa.Column("starts", sa.Integer, nullable=False),
        sa.Column("started_ms", sa.BigInteger, nullable=False),
    )
    return InboxTables(processed, started)


def _identity_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("fingerprint", TOKEN),
        sa.Column("subscriber", FIELD, nullable=False),
        sa.Column("tenant", FIELD),
        sa.Column("event_id", FIELD, nullable=False),
    ]
