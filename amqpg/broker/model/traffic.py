"""Totals of what has happened to messages, under the names that RabbitMQ's API gives them."""

from __future__ import annotations


class Traffic:
    """Of a virtual host, an exchange, a queue or a channel, since that was made or recovered."""

    __slots__ = (
        "publish",
        "publish_out",
        "confirm",
        "return_unroutable",
        "drop_unroutable",
        "deliver",
        "deliver_no_ack",
        "get",
        "get_no_ack",
        "get_empty",
        "redeliver",
        "ack",
    )

    def __init__(self) -> None:
        #: Messages published, and those of them that reached a queue.
        self.publish = self.publish_out = 0
        self.confirm = self.return_unroutable = self.drop_unroutable = 0
        self.deliver = self.deliver_no_ack = self.get = self.get_no_ack = self.get_empty = 0
        self.redeliver = self.ack = 0

    @property
    def deliver_get(self) -> int:
        return self.deliver + self.deliver_no_ack + self.get + self.get_no_ack

    def count_delivery(self, is_get: bool, no_ack: bool, redelivered: bool) -> None:
        if is_get and no_ack:
            self.get_no_ack += 1
        elif is_get:
            self.get += 1
        elif no_ack:
            self.deliver_no_ack += 1
        else:
            self.deliver += 1
        if redelivered:
            self.redeliver += 1
