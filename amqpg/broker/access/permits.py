"""What one user has been allowed in one virtual host, remembered until a definition changes."""

from __future__ import annotations

from amqpg.broker.access.control import Access, AccessControl, Action, Resource
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import ExchangeSpec
from amqpg.codec.replies import Reply

_MOST_REMEMBERED = 1024


class Permits:
    __slots__ = ("_access", "_allowed", "_allows_all", "_revision", "_user", "_vhost")

    def __init__(self, access: AccessControl, user: str, vhost: str) -> None:
        self._access = access
        self._user = user
        self._vhost = vhost
        self._allowed: set[tuple[Action, Resource, str]] = set()
        self._allows_all = False
        self._revision = -1

    def has(self, action: Action, kind: Resource, name: str) -> bool:
        """Whether it is known to be allowed, so that `check` would not have to ask."""
        if self._revision != self._access.registry.revision:
            self._revision = self._access.registry.revision
            self._allowed.clear()
            self._allows_all = self._access.allows_all(self._user, self._vhost)
        return self._allows_all or (action, kind, name) in self._allowed

    def check(self, action: Action, kind: Resource, name: str) -> None:
        """Refuse what the user may not do. It may yield, so ask before looking into the model."""
        if self.has(action, kind, name):
            return
        known_as = "amq.default" if kind == "exchange" and not name else name
        if not self._access.allows(Access(self._user, self._vhost, action, kind, known_as)):
            raise self._refusal(describe(kind, known_as, self._vhost))
        if len(self._allowed) >= _MOST_REMEMBERED:
            self._allowed.clear()
        self._allowed.add((action, kind, name))

    def restricts_keys(self, exchange: ExchangeSpec) -> bool:
        """Whether the user has a topic permission on the exchange."""
        key = self._vhost, self._user, exchange.name
        return exchange.type == "topic" and bool(
            self._access.registry.get("topic_permissions", *key)
        )

    def check_key(self, action: Action, exchange: ExchangeSpec, key: str) -> None:
        """Refuse a routing key or a binding key that a topic permission does not allow."""
        access = Access(self._user, self._vhost, action, "exchange", exchange.name)
        if self.restricts_keys(exchange) and not self._access.allows_key(access, key):
            raise self._refusal(
                f"topic '{key}' in {describe('exchange', exchange.name, self._vhost)}"
            )

    def _refusal(self, subject: str) -> Refusal:
        return Refusal(Reply.ACCESS_REFUSED, f"access to {subject} refused for user '{self._user}'")
