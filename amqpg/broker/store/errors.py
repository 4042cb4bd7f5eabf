"""Why a data directory cannot be used."""

from __future__ import annotations

from amqpg.errors import BrokerError


class StoreError(BrokerError):
    """The data directory cannot be read or written."""


class StoreLocked(StoreError):
    """Another process is using the data directory."""


class StoreTooNew(StoreError):
    """A later version of amqpg wrote the data directory."""


class StoreDamaged(StoreError):
    """Data that had been synced is missing or fails its checksum."""
