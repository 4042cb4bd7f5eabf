"""A broker's plain options. The command line makes its flags from these fields."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from amqpg.codec.frames import MIN_FRAME_MAX
from amqpg.errors import BrokerError

KIB, MIB = 2**10, 2**20


def _option(default: Any, help: str, least: float = 1, most: float = 2**62) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = field(default="127.0.0.1", metadata={"help": "Address to listen on."})
    port: int | None = _option(5672, "Port for plain AMQP; 0 picks a free one.", 0, 65535)
    allow_remote_guest: bool = field(
        default=False, metadata={"help": "Let guest log in from other machines, as CI may need."}
    )

    channel_max: int = _option(2047, "Most channels on one connection.", 1, 65535)
    frame_max: int = _option(128 * KIB, "Largest frame, in bytes.", MIN_FRAME_MAX, 2**31)
    heartbeat: int = _option(60, "Heartbeat to propose, in seconds; 0 for none.", 0, 65535)
    handshake_timeout: float = _option(10.0, "Seconds from connecting to being logged in.", 0.01)
    close_timeout: float = _option(3.0, "Seconds that a client has to answer a close.", 0.01)
    consumer_timeout: float | None = _option(
        None, "Seconds after which an unsettled delivery closes its channel.", 0.01
    )

    max_connections: int = _option(10_000, "Most logged-in connections.")
    max_login_frame: int = _option(8 * KIB, "Largest frame before login, in bytes.", 512, 2**31)
    max_message_size: int = _option(128 * MIB, "Largest message body, in bytes.", 1, 2**31)
    max_table_depth: int = _option(64, "Deepest nesting of tables and arrays.", 4, 256)
    max_transaction_bytes: int = _option(256 * MIB, "Most uncommitted bytes on one connection.")
    max_queue_length: int | None = _option(None, "Most ready messages in any one queue.", 0)
    max_store_bytes: int | None = _option(
        None, "Size of the data directory past which persistent publishes are nacked."
    )
    memory_limit: int | None = _option(
        None,
        "Resident bytes at which publishers are paused. By default 60% of the machine's "
        "or the container's memory.",
    )
    disk_free_limit: int = _option(128 * MIB, "Free disk bytes at which publishers are paused.", 0)
    event_buffer: int = _option(4096, "Events that may wait for slow subscribers.")

    def __post_init__(self) -> None:
        if type(self.allow_remote_guest) is not bool:  # the text "false" must not open the door
            raise BrokerError("allow_remote_guest must be True or False")
        for option in fields(self):
            value, limits, hint = getattr(self, option.name), option.metadata, str(option.type)
            if "least" not in limits or (value is None and "None" in hint):
                continue
            kinds, kind = ((int, float), "number") if "float" in hint else ((int,), "whole number")
            if type(value) not in kinds or not limits["least"] <= value <= limits["most"]:
                most = "up" if limits["most"] == 2**62 else f"to {limits['most']}"
                raise BrokerError(
                    f"{option.name} must be a {kind} from {limits['least']} {most}, not {value!r}"
                )
