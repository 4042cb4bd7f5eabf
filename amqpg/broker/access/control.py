"""Who may log in, and what they may touch."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from amqpg.broker.access.users import User
from amqpg.broker.bounded_log import BoundedLog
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
    """Decides on logins and access, from the list of users or by asking the application."""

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
        self._log = BoundedLog()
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

    def accepts_new_secret(self, login: Login) -> bool:
        """As in RabbitMQ, a stored password does not expire, so there is nothing to check."""
        return self._authenticator is None or self.admits(login)

    def allows(self, access: Access) -> bool:
        if self._authorizer is not None:
            return self._ask(self._authorizer, access)
        user = self.users.get(access.username)
        if user is None or user.permissions is None:  # None: the authenticator vouched for them
            return True
        permissions = user.permissions.get(access.vhost)
        if permissions is None:
            return False
        try:
            return access.action == "connect" or permissions.allow(access.action, access.name)
        except TimeoutError:
            self._log.error("refusing %r, because the user's pattern backtracks too much", access)
            return False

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
