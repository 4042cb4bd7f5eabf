"""Users, their passwords and their permissions."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Literal

from amqpg.broker.model.patterns import compile_pattern
from amqpg.errors import BrokerError

#: What RabbitMQ puts before the name of a hash algorithm.
HASHING = "rabbit_password_hashing_"
_SALT_SIZE = 4


@dataclass(frozen=True)
class Permissions:
    """Regular expressions, searched for in a name. An empty or omitted one allows nothing."""

    configure: str = ""
    write: str = ""
    read: str = ""

    def __post_init__(self) -> None:
        for action, pattern in vars(self).items():
            try:
                compile_pattern(pattern)
            except ValueError as error:
                raise BrokerError(f"the {action} pattern {pattern!r} is invalid: {error}") from None


@dataclass(frozen=True)
class User:
    """Give a password, or its hash in RabbitMQ's format. With neither, no password logs in."""

    name: str
    password: InitVar[str | None] = None
    _: KW_ONLY
    password_hash: str = field(default="", repr=False)
    algorithm: Literal["sha256", "sha512", "md5"] = "sha256"
    #: By virtual host. None allows everything, everywhere.
    permissions: Mapping[str, Permissions] | None = None
    #: RabbitMQ's tags for the management API; and `impersonator`, which may set any `user_id`.
    tags: tuple[str, ...] = ()

    def __post_init__(self, password: str | None) -> None:
        if self.algorithm not in ("sha256", "sha512", "md5"):
            raise BrokerError(f"user {self.name!r}: unknown hash algorithm {self.algorithm!r}")
        if password:
            salted = self._salted(os.urandom(_SALT_SIZE), password)
            object.__setattr__(self, "password_hash", base64.b64encode(salted).decode())
        try:
            size = len(base64.b64decode(self.password_hash, validate=True))
        except ValueError:
            size = -1
        if size not in (0, _SALT_SIZE + hashlib.new(self.algorithm).digest_size):
            raise BrokerError(
                f"user {self.name!r}: password_hash is not base64 of a salted {self.algorithm} hash"
            )

    def _salted(self, salt: bytes, password: str) -> bytes:
        secret = password.encode("utf-8", "surrogateescape")
        return salt + hashlib.new(self.algorithm, salt + secret).digest()

    def has_password(self, password: str) -> bool:
        known = base64.b64decode(self.password_hash)
        return hmac.compare_digest(known, self._salted(known[:_SALT_SIZE], password))
