"""What a broker tells its subscribers. Events carry identities and sizes, never bodies."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Kind(str, Enum):
    CONNECTION_OPENED = "connection.opened"
    CONNECTION_AUTHENTICATED = "connection.authenticated"
    CONNECTION_CLOSED = "connection.closed"
    CHANNEL_OPENED = "channel.opened"
    CHANNEL_CLOSED = "channel.closed"
    CONSUMER_REGISTERED = "consumer.registered"
    CONSUMER_CANCELLED = "consumer.cancelled"
    MESSAGE_PUBLISHED = "message.published"
    MESSAGE_REFUSED = "message.refused"
    MESSAGE_ENQUEUED = "message.enqueued"
    MESSAGE_DELIVERED = "message.delivered"
    MESSAGE_ACKED = "message.acked"
    MESSAGE_NACKED = "message.nacked"
    MESSAGE_REJECTED = "message.rejected"
    MESSAGE_EXPIRED = "message.expired"
    MESSAGE_DEAD_LETTERED = "message.dead_lettered"
    MESSAGE_DROPPED = "message.dropped"
    STORE_FLUSHED = "store.flushed"
    ALARM_RAISED = "alarm.raised"
    ALARM_CLEARED = "alarm.cleared"

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    #: Seconds since the epoch.
    time: float


@dataclass(frozen=True, slots=True)
class ConnectionEvent(Event):
    connection: int
    #: The client's address and port.
    peer: str
    #: Known from authentication on, as is the name that the client gave its connection.
    user: str | None = None
    vhost: str | None = None
    name: str | None = None
    #: Why it closed.
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class ChannelEvent(Event):
    connection: int
    channel: int


@dataclass(frozen=True, slots=True)
class ConsumerEvent(Event):
    connection: int
    channel: int
    vhost: str
    queue: str
    consumer_tag: str


@dataclass(frozen=True, slots=True)
class MessageEvent(Event):
    vhost: str
    exchange: str
    routing_key: str
    message_id: str | None
    #: Of the body, in bytes.
    size: int
    queue: str | None = None
    #: The publisher's or the consumer's, where one of them acted.
    connection: int | None = None
    channel: int | None = None
    #: Published: no queue took it.
    unroutable: bool = False
    #: Nacked or rejected: it goes back to its queue.
    requeue: bool = False
    #: Refused, dead-lettered or dropped: why.
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class StoreEvent(Event):
    size: int
    seconds: float


@dataclass(frozen=True, slots=True)
class AlarmEvent(Event):
    alarm: str
