"""The station's server. It embeds the broker, owns the state, and announces every change."""

from gevent import monkey

monkey.patch_all()

import argparse
import contextlib
import re
from pathlib import Path

import console
import forecourt
import gevent
from gevent.lock import RLock
from logins import SERVER, Logins
from names import CHANGES, COMMANDS, SALES, Refused, describe
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import sessionmaker

import amqpg
from amqpg.broker import Broker, BrokerError, Kind

RULES = {
    "hold": forecourt.hold,
    "release": forecourt.release,
    "sell": forecourt.sell,
    "reverse": forecourt.reverse,
}


class Server:
    def __init__(self, directory, port):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._engine = create_engine(f"sqlite:///{directory}/station.db")
        forecourt.Base.metadata.create_all(self._engine)
        self._sessions = sessionmaker(self._engine)
        self._logins = Logins(self._sessions)
        self._broker = Broker(
            directory / "broker",
            port=port,
            heartbeat=5,  # So that a pulled cable is noticed in ten seconds.
            authenticator=self._logins.authenticate,
            authorizer=self._logins.authorize,
        )
        self._broker.subscribe(
            self._logins.note_event, [Kind.CONNECTION_AUTHENTICATED, Kind.CONNECTION_CLOSED]
        )
        self._in_order = RLock()  # Versions are announced in the order that they commit.

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self._engine.dispose)
            stack.enter_context(self._broker)
            connection = amqpg.Connection(self._url(SERVER, self._logins.server_key))
            self._channel = channel = stack.enter_context(connection).channel()
            channel.declare_exchange(CHANGES, "topic")
            channel.declare_exchange(COMMANDS, "fanout")
            channel.declare_queue("commands")
            channel.bind_queue("commands", COMMANDS)
            channel.declare_queue("sales")
            channel.consume("commands", self._answer, concurrency=1)
            channel.consume("sales", self._reconcile, concurrency=1, on_error=_keep_sale)
            stack.callback(gevent.spawn(self._tick).kill)
            self._running = stack.pop_all()
        print(f"server: open on port {self._broker.port}")
        return self

    def __exit__(self, *exc_info):
        self._running.close()

    def _url(self, name, key):
        return f"amqp://{name}:{key}@127.0.0.1:{self._broker.port}/"

    # At the console

    def enrol(self, name, role="till"):
        """enrol NAME [supervisor]: give a till a key, and show the URL that it logs in with"""
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,29}", name) or name == SERVER:
            raise Refused("a name has up to 30 small letters, digits and dashes, such as till-1")
        if role not in ("till", "supervisor"):
            raise Refused("the role is till or supervisor")
        self._channel.declare_exchange(SALES + name, "topic")
        self._channel.bind_queue("sales", SALES + name, "#")
        return self._url(name, self._logins.issue_key(name, role == "supervisor"))

    def fill(self, pump: int, cents: int):
        """fill PUMP CENTS: a customer hangs up the nozzle"""
        if not (0 < pump < 100 and 0 < cents < 1_000_000):
            raise Refused("a pump is 1 to 99, and a fill 1 to 999999 cents")
        return describe(self._apply(lambda session: forecourt.add_fill(session, pump, cents)))

    def tills(self):
        """tills: who is connected"""
        return f"present: {', '.join(self._logins.present()) or 'nobody'}"

    # From the tills

    def _answer(self, request):
        try:
            reply = self._obey(request.user_id, request.routing_key, request.json())
        except Refused as refusal:
            reply = {"refused": str(refusal)}
        request.reply(json=reply, persistent=False)

    def _obey(self, sender, command, arguments):
        if sender is None:  # If it is there, the broker has checked it against the login.
            raise Refused("a command needs a user_id")
        if command == "snapshot":
            with self._sessions() as session:
                return forecourt.snapshot(session)
        if command not in RULES:
            raise Refused(f"there is no command {command!r}")
        return self._apply_for(sender, RULES[command], arguments)

    def _reconcile(self, sale):
        """The exchange tells whose it is, since no other till may write there."""
        self._apply_for(sale.exchange.removeprefix(SALES), forecourt.record_sale, sale.json())

    def _apply_for(self, name, rule, arguments):
        return self._apply(
            lambda session: rule(session, session.get_one(forecourt.Account, name), **arguments)
        )

    # To the tills

    def _apply(self, change):
        with self._in_order:
            with self._sessions.begin() as session:
                before = forecourt.version(session)
                fill = change(session).as_json()
                version = forecourt.version(session)
            if version != before:
                print(f"server: version {version}: {describe(fill)}")
                self._announce(f"pump.{fill['pump']}.{fill['state']}", version=version, fill=fill)
        return fill

    def _tick(self):
        """Without this, a till would learn that it missed a change only from the next one."""
        while True:
            gevent.sleep(1)
            with self._in_order:
                with self._sessions() as session:
                    version = forecourt.version(session)
                self._announce("tick", version=version)

    def _announce(self, topic, **news):
        # Nobody may be listening, and a lost announcement is only a gap, which tills mend.
        try:
            self._channel.publish(CHANGES, topic, json=news, persistent=False, mandatory=False)
        except amqpg.PublishError as error:
            print(f"server: {error}")


def _keep_sale(delivery, error):
    """Wait out a locked or full database. A sale that makes no sense goes to sales.dead."""
    return amqpg.OnError.REQUEUE if isinstance(error, OperationalError) else amqpg.OnError.PARK


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where to keep the state and the broker's log")
    parser.add_argument("--port", type=int, default=5673)
    options = parser.parse_args()
    try:
        with Server(options.directory, options.port) as server:
            console.run(server.enrol, server.fill, server.tills)
    except BrokerError as error:
        raise SystemExit(error) from None
