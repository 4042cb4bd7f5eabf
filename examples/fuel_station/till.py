"""A till. It follows the server's changes, sends it commands, and goes on selling without it."""

from gevent import monkey

monkey.patch_all()

import argparse
import contextlib
import logging
import os
import re
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import console
import gevent
from board import Board
from names import CHANGES, COMMANDS, SALES, SOLD_TWICE, Refused, describe
from sqlalchemy import MetaData, create_engine

import amqpg
from amqpg_outbox import AmqpSink, Outbox, Relay

metadata = MetaData()
outbox = Outbox(metadata)


class Offline(Refused):
    """No answer came. Unlike other refusals, the command may have been carried out."""


class Till:
    def __init__(self, directory, url):
        self.name = urlsplit(url).username
        self.board = Board(lambda: self._call("snapshot"), self._say)
        self._url = url
        self._link = contextlib.ExitStack()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._engine = create_engine(f"sqlite:///{directory}/{self.name}.db")
        metadata.create_all(self._engine)

    def __enter__(self):
        self.plug()
        return self

    def __exit__(self, *exc_info):
        self.unplug()
        self._engine.dispose()

    def _say(self, text):
        print(f"{self.name}: {text}")

    # At the console

    def fills(self):
        """fills: list those that are due, held or flagged"""
        lines = [describe(fill) for _, fill in sorted(self.board.fills.items())]
        return "\n".join([*lines, f"{len(lines)} unsettled, {len(self._queued())} sales queued"])

    def hold(self, fill: int):
        """hold FILL: keep other tills off it while the customer pays"""
        return describe(self._call("hold", fill_id=fill))

    def release(self, fill: int):
        """release FILL: let go of it; a supervisor may release any till's"""
        return describe(self._call("release", fill_id=fill))

    def sell(self, fill: int):
        """sell FILL: take the money, with or without the server"""
        if fill in self._queued():
            raise Refused(f"this till has sold fill {fill} already")
        sale = {"fill_id": fill, "sale_id": uuid.uuid4().hex}
        try:
            return describe(self._call("sell", **sale))
        except Offline:
            if fill not in self.board.fills or self.board.fills[fill]["state"] == SOLD_TWICE:
                raise
        # The server may have this sale already, and will then know it by its id.
        with self._engine.begin() as database:
            outbox.add(database, "sale", sale, key=self.name)
        return f"fill {fill} is sold offline, and queued for the server"

    def reverse(self, fill: int, till=None):
        """reverse FILL [TILL]: refund a sale; a supervisor may name another till"""
        return describe(self._call("reverse", fill_id=fill, till=till or self.name))

    def unplug(self):
        """unplug: act as if the network cable were out"""
        self._link.close()

    def plug(self):
        """plug: put the cable back"""
        self.unplug()
        self._connection = amqpg.Connection(self._url, timeout=10)
        self._channel = self._connection.channel()
        self._link.callback(self._connection.close)
        sink = AmqpSink(self._connection, SALES + self.name)
        self._link.enter_context(Relay(outbox, self._engine, sink))
        self._link.callback(gevent.spawn(self._subscribe).kill)

    # With the server

    def _subscribe(self):
        """Keep trying until it has worked once. From then on the Connection restores it all."""
        while True:
            try:
                # A till that falls this far behind loses the oldest changes, and sees a gap.
                queue = self._channel.declare_queue(arguments={"x-max-length": 1000})
                self._channel.bind_queue(queue, CHANGES, "pump.#")
                self._channel.bind_queue(queue, CHANGES, "tick")
                self._channel.consume(queue, self._follow, concurrency=1)
                break
            except amqpg.Error as error:
                self._say(f"offline: {error}")
                gevent.sleep(2)
        with contextlib.suppress(Offline):
            self.board.refresh()

    def _follow(self, delivery):
        with contextlib.suppress(Offline):  # The next tick shows the gap again.
            self.board.follow(**delivery.json())

    def _call(self, command, **arguments):
        if not self._connection.is_ready:
            raise Offline("the server cannot be reached")
        try:
            reply = self._channel.call(COMMANDS, command, json=arguments, user_id=self.name).json()
        except amqpg.Error as error:
            raise Offline(f"no answer came, so look before you repeat it: {error}") from error
        if "refused" in reply:
            raise Refused(reply["refused"])
        return reply

    def _queued(self):
        with self._engine.connect() as database:
            return [event.payload["fill_id"] for event in outbox.pending(database)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where to keep sales made offline")
    options = parser.parse_args()
    url = os.environ.get("AMQP_URL", "")
    if not re.fullmatch(r"amqps?://[a-z0-9-]+:\w+@.+", url):
        parser.error("set AMQP_URL to the URL that `enrol NAME` shows at the server's console")
    try:
        amqpg.Connection(url)  # This only reads the URL.
    except amqpg.URLError as error:
        parser.error(f"AMQP_URL: {error}")
    logging.basicConfig(level=logging.ERROR)  # An outage is routine here, and warns at each try.
    with Till(options.directory, url) as till:
        console.run(
            till.fills, till.hold, till.release, till.sell, till.reverse, till.unplug, till.plug
        )
