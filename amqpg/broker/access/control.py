"""Who may log in, and what they may touch."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from amqpg.broker.access.users import HASHING, User
from amqpg.broker.bounded_log import BoundedLog
from amqpg.broker.model.patterns import compile_pattern
from amqpg.broker.model.registry import Registry
from amqpg.net.hub import Signal, spawn_worker

Action = Literal["connect", "configure", "write", "read"]
Resource = Literal["vhost", "exchange", "queue"]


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
    action: Action
    kind: Resource
    name: str


Authenticator = Callable[[Login], bool]
Authorizer = Callable[[Access], bool]


class AccessControl:
    """Decides on logins and access, from the definitions as they are now or by asking."""

    def __init__(
        self,
        registry: Registry,
        authenticator: Authenticator | None = None,
        authorizer: Authorizer | None = None,
        timeout: float = 0,
        allow_remote_guest: bool = False,
    ) -> None:
        self.registry = registry
        self.has_authenticator = authenticator is not None
        self._authenticator = authenticator
        self._authorizer = authorizer
        self._timeout = timeout
        self.allows_remote_guest = allow_remote_guest
        self._log = BoundedLog()
        self._nobody = User("", os.urandom(16).hex()).password_hash

    def admits(self, login: Login) -> bool:
        if login.username == "guest" and not (self.allows_remote_guest or is_loopback(login.host)):
            return False
        if self._authenticator is not None:
            return self._ask(self._authenticator, login)
        entry = self.registry.entry("users", login.username)
        if login.password is None:
            return bool(entry)
        # An unknown name costs as much as a known one, so that timing does not tell them apart.
        salted = entry.get("password_hash", self._nobody)
        algorithm = entry.get("hashing_algorithm", "sha256").removeprefix(HASHING)
        return User("", password_hash=salted, algorithm=algorithm).has_password(login.password)

    def accepts_new_secret(self, login: Login) -> bool:
        """As in RabbitMQ, a stored password does not expire, so there is nothing to check."""
        return self._authenticator is None or self.admits(login)

    def allows(self, access: Access) -> bool:
        if self._authorizer is not None:
            return self._ask(self._authorizer, access)
        user = self.registry.entry("users", access.username)
        if not user:  # the authenticator has vouched for them, or they were deleted
            is_deleted = self.registry.get("deleted_users", access.username) is not None
            return self.has_authenticator and not is_deleted
        patterns = self.registry.entry("permissions", access.vhost, access.username)
        if not patterns:
            return bool(user.get("unrestricted"))
        if access.action == "connect":
            return True
        return self._matches(patterns[access.action], access.name, access)

    def allows_all(self, username: str, vhost: str) -> bool:
        """Whether the definitions show that `allows` would say yes to anything there."""
        user = self.registry.entry("users", username)
        if self._authorizer is not None or not user:
            return False
        patterns = self.registry.entry("permissions", vhost, username)
        if not patterns:
            return bool(user.get("unrestricted"))
        return all(patterns[action] == ".*" for action in ("configure", "write", "read"))

    def allows_key(self, access: Access, key: str) -> bool:
        """Whether the user's topic permission on the exchange, which must exist, allows a key."""
        entry = self.registry.entry("topic_permissions", access.vhost, access.username, access.name)
        names = {"{username}": access.username, "{vhost}": access.vhost}
        pattern = re.sub(
            r"\{(username|vhost)\}", lambda found: re.escape(names[found[0]]), entry[access.action]
        )
        return self._matches(pattern, key, access)

    def _matches(self, pattern: str, name: str, access: Access) -> bool:
        try:
            return bool(pattern) and compile_pattern(pattern).is_found_in(name)
        except (TimeoutError, ValueError) as error:
            why = "backtracks too much" if isinstance(error, TimeoutError) else f"fails: {error}"
            self._log.error("refusing %r, because the user's pattern %s", access, why)
            return False

    def may_impersonate(self, username: str) -> bool:
        return "impersonator" in self.registry.entry("users", username).get("tags", ())

    def _ask(self, judge: Callable[[Any], bool], question: Login | Access) -> bool:
        """Ask in a worker, since it may block. Anything but a timely True is a no."""
        answers: list[object] = []
        answered = Signal()

        def ask() -> None:
            try:
                answers.append(judge(question))
            except Exception:
                self._log.error("refusing %r, because %r raised", question, judge, exc_info=True)
            finally:
                answered.set()

        spawn_worker(ask)
        if not answered.wait(self._timeout):
            self._log.error(
                "refusing %r, because %r took over %g s", question, judge, self._timeout
            )
        elif answers and answers[0] and answers[0] is not True:
            self._log.error("refusing %r, because %r returned no bool", question, judge)
        return bool(answers) and answers[0] is True


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
