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
        "expired",
        "dead_lettered",
        "dropped",
        "refused",
    )

    def __init__(self) -> None:
        #: Messages published, and those of them that reached a queue.
        self.publish = self.publish_out = 0
        self.confirm = self.return_unroutable = self.drop_unroutable = 0
        self.deliver = self.deliver_no_ack = self.get = self.get_no_ack = self.get_empty = 0
        self.redeliver = self.ack = 0
        #: RabbitMQ's API lacks these. What expires is then dead-lettered or dropped too.
        self.expired = self.dead_lettered = self.dropped = self.refused = 0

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


class ChannelTraffic:
    """Counts what a channel does in its own totals, and in those of what it touches."""

    __slots__ = ("own", "_vhost")

    def __init__(self, vhost: Traffic) -> None:
        self.own = Traffic()
        self._vhost = vhost

    def count_publish(self, exchange: Traffic, routed: bool) -> None:
        self.own.publish += 1
        self._vhost.publish += 1
        exchange.publish += 1
        if routed:
            exchange.publish_out += 1

    def count_unroutable(self, mandatory: bool) -> None:
        if mandatory:
            self.own.return_unroutable += 1
            self._vhost.return_unroutable += 1
        else:
            self.own.drop_unroutable += 1
            self._vhost.drop_unroutable += 1

    def count_confirms(self, count: int) -> None:
        self.own.confirm += count
        self._vhost.confirm += count

    def count_delivery(self, queue: Traffic, is_get: bool, no_ack: bool, again: bool) -> None:
        self.own.count_delivery(is_get, no_ack, again)
        self._vhost.count_delivery(is_get, no_ack, again)
        queue.count_delivery(is_get, no_ack, again)

    def count_empty_get(self, queue: Traffic) -> None:
        self.own.get_empty += 1
        self._vhost.get_empty += 1
        queue.get_empty += 1

    def count_ack(self, queue: Traffic) -> None:
        self.own.ack += 1
        self._vhost.ack += 1
        queue.ack += 1
