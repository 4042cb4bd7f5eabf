"""Who may log in, and what they may touch."""

from __future__ import annotations

import base64
import hashlib
import hmac
import ipaddress
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any, Literal

from amqpg.errors import BrokerError
from amqpg.net.hub import Signal, spawn_worker

log = logging.getLogger("amqpg.broker")

_SALT_SIZE = 4


@dataclass(frozen=True)
class Login:
    """The question put to an authenticator."""

    username: str
    #: None only with `login_by_certificate`, when a verified certificate gave the name.
    password: str | None = field(repr=False)
    #: The client's IP address.
    host: str
    #: Its verified certificate, as `ssl.SSLSocket.getpeercert` gives it.
    certificate: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Access:
    """The question put to an authorizer. The default exchange is called `amq.default`."""

    username: str
    vhost: str
    action: Literal["connect", "configure", "write", "read"]
    kind: Literal["vhost", "exchange", "queue"]
    name: str


Authenticator = Callable[[Login], bool]
Authorizer = Callable[[Access], bool]


@dataclass(frozen=True)
class Permissions:
    """Regular expressions, searched for in a name. An empty or omitted one allows nothing."""

    configure: str = ""
    write: str = ""
    read: str = ""

    def __post_init__(self) -> None:
        for action, pattern in vars(self).items():
            try:
                re.compile(pattern)
            except re.error as error:
                raise BrokerError(f"the {action} pattern {pattern!r} is invalid: {error}") from None

    def allow(self, action: str, name: str) -> bool:
        pattern = getattr(self, action)
        return bool(pattern and re.search(pattern, name))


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
    #: Only `impersonator` has an effect: it lifts the check of the `user_id` property.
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


class Gate:
    """Answers both questions, from the list of users or by asking the application."""

    def __init__(
        self,
        users: Iterable[User] | None,
        authenticator: Authenticator | None,
        authorizer: Authorizer | None,
        timeout: float,
    ) -> None:
        if users is None:
            users = [] if authenticator else [User("guest", "guest")]
        self.users = {user.name: user for user in users}
        self._authenticator = authenticator
        self._authorizer = authorizer
        self._timeout = timeout
        self._nobody = User("", os.urandom(16).hex())

    def admits(self, login: Login) -> bool:
        if login.username == "guest" and not is_loopback(login.host):
            return False
        if self._authenticator is not None:
            return self._ask(self._authenticator, login)
        if login.password is None:
            return login.username in self.users
        # An unknown name costs as much as a known one, so that timing does not tell them apart.
        return self.users.get(login.username, self._nobody).has_password(login.password)

    def allows(self, access: Access) -> bool:
        if self._authorizer is not None:
            return self._ask(self._authorizer, access)
        user = self.users.get(access.username)
        if user is None or user.permissions is None:  # None: the authenticator vouched for them
            return True
        permissions = user.permissions.get(access.vhost)
        if permissions is None:
            return False
        return access.action == "connect" or permissions.allow(access.action, access.name)

    def may_impersonate(self, username: str) -> bool:
        return username in self.users and "impersonator" in self.users[username].tags

    def _ask(self, judge: Callable[[Any], bool], question: Login | Access) -> bool:
        """Ask in a worker, since it may block. Anything but a timely True is a no."""
        answers: list[object] = []
        answered = Signal()

        def ask() -> None:
            try:
                answers.append(judge(question))
            except Exception:
                log.exception("refusing %r, because %r raised", question, judge)
            finally:
                answered.set()

        spawn_worker(ask)
        if not answered.wait(self._timeout):
            log.error("refusing %r, because %r took over %g s", question, judge, self._timeout)
        elif answers and answers[0] and answers[0] is not True:
            log.error("refusing %r, because %r returned no bool", question, judge)
        return bool(answers) and answers[0] is True


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
