"""The limits of users and virtual hosts on connections and channels."""

from __future__ import annotations

from collections import Counter

from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import Registry
from amqpg.codec.replies import Reply

#: A limit's section, owner and name.
_Quota = tuple[str, str, str]


class Quotas:
    """It counts with or without a limit, since one may be set at any time."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._used = Counter[_Quota]()

    def add_connection(self, user: str, vhost: str) -> None:
        of_vhost = "vhost_limits", vhost, "max-connections"
        of_user = "user_limits", user, "max-connections"
        if (limit := self._reached(of_vhost)) is not None:
            refused = f"access to vhost '{vhost}' refused for user '{user}'"
            raise Refusal(Reply.NOT_ALLOWED, f"{refused}: connection limit ({limit}) is reached")
        if (limit := self._reached(of_user)) is not None:
            text = (
                f"connection refused for user '{user}': user connection limit ({limit}) is reached"
            )
            raise Refusal(Reply.NOT_ALLOWED, text)
        self._used.update([of_vhost, of_user])

    def remove_connection(self, user: str, vhost: str) -> None:
        self._release(("vhost_limits", vhost, "max-connections"))
        self._release(("user_limits", user, "max-connections"))

    def add_channel(self, user: str) -> None:
        quota = "user_limits", user, "max-channels"
        if (limit := self._reached(quota)) is not None:
            raise Refusal(
                Reply.NOT_ALLOWED,
                f"number of channels opened for user '{user}' has reached the maximum allowed "
                f"user limit of ({limit})",
            )
        self._used[quota] += 1

    def remove_channel(self, user: str) -> None:
        self._release(("user_limits", user, "max-channels"))

    def _reached(self, quota: _Quota) -> float | None:
        limit = self._registry.limit(*quota)
        return limit if self._used[quota] >= limit else None

    def _release(self, quota: _Quota) -> None:
        self._used[quota] -= 1
        if not self._used[quota]:
            del self._used[quota]
