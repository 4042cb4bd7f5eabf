"""How the broker says no. The wording is RabbitMQ's, because some clients compare it."""

from __future__ import annotations

from amqpg.codec.replies import Reply


class Refusal(Exception):
    """The client asked for something wrong. The reply code says what closes."""

    def __init__(self, code: Reply, detail: str, *, fatal: bool = False) -> None:
        super().__init__(f"{code.name} - {detail}")
        self.code = code
        self.detail = detail
        self.closes_connection = fatal or code.closes_connection
        #: The class and method that were refused, in wire form, once the protocol layer knows.
        self.method_id = b""

    def close_arguments(self) -> tuple[int, str, int, int]:
        """Reply code, reply text, and the class and method that were refused."""
        text = str(self)
        data = text.encode("utf-8", "surrogateescape")
        if len(data) > 255:
            text = data[:252].decode("utf-8", "ignore") + "..."
        return self.code, text, *divmod(int.from_bytes(self.method_id, "big"), 65536)


def describe(kind: str, name: str, vhost: str) -> str:
    return f"{kind} '{name}' in vhost '{vhost}'"
