"""The handle that programs hold. Its methods may be called from any thread or greenlet."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gevent.lock import Semaphore

from amqpg.broker.access.control import AccessControl, Authenticator, Authorizer
from amqpg.broker.access.users import User
from amqpg.broker.definitions import Definitions, Source, read
from amqpg.broker.model.events import Event, Kind
from amqpg.broker.model.pausing import Pause, no_pause
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import Registry
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier, Subscription
from amqpg.broker.operations import loading
from amqpg.broker.operations.operator import wait_for_sync
from amqpg.broker.settings import Settings
from amqpg.broker.stats import Stats
from amqpg.broker.tls import BrokerTLS
from amqpg.codec.properties import Properties, decode_header
from amqpg.errors import BrokerError
from amqpg.net.hub import IOHub, after_fork_in_child, call_elsewhere, io_hub, spawn_worker

if TYPE_CHECKING:
    from typing_extensions import Self

    from amqpg.broker.http.server import HTTPServer

T = TypeVar("T")


@dataclass(frozen=True)
class QueuedMessage:
    """A ready message, as `Broker.peek` shows it."""

    exchange: str
    routing_key: str
    body: bytes
    properties: Properties
    redelivered: bool


class Broker:
    """An AMQP 0-9-1 broker that keeps durable things in `data_dir`.

    `definitions` is a definitions.json in RabbitMQ's format, which every start declares.
    `status_port` opens the status page, to the host names in `status_names` and to bare addresses.
    `management_port` opens RabbitMQ's management API, to the users whose tags allow it.
    `on_recovery(done, total)` is told how many bytes of the log a start has read.
    `settings` are the fields of `Settings`: host, port, and the limits.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None,
        *,
        vhosts: Iterable[str] = ("/",),
        users: Iterable[User] | None = None,
        authenticator: Authenticator | None = None,
        authorizer: Authorizer | None = None,
        definitions: Source | None = None,
        tls: BrokerTLS | None = None,
        status_port: int | None = None,
        status_host: str = "127.0.0.1",
        status_names: Iterable[str] = (),
        management_port: int | None = None,
        management_host: str = "127.0.0.1",
        io_thread: bool = False,
        on_recovery: Callable[[int, int], None] | None = None,
        **settings: Any,
    ) -> None:
        self.data_dir = None if data_dir is None else Path(data_dir).absolute()
        self.settings = Settings(**settings)
        if self.settings.port is None and tls is None:
            raise BrokerError("port=None leaves nothing to listen on; give a port, or tls=")
        for name, port in ("status_port", status_port), ("management_port", management_port):
            if port is not None and not (type(port) is int and 0 <= port < 2**16):
                raise BrokerError(f"{name} must be from 0 to 65535, not {port!r}")
        #: The ports in use once started. A port picked for 0 is kept for later starts.
        self.port = self.settings.port
        self.tls_port = tls.port if tls else None
        self.status_port = status_port
        self.management_port = management_port
        self._management_host = management_host
        self._status_host = status_host
        self._status_names = _names(status_names)
        self._source = definitions
        self._vhosts = _names(vhosts)
        self._users = None if users is None else list(users)
        #: Read now, so that a bad file fails early. Later starts read it again.
        self._given: Definitions | None = self._read_given()
        self._judges = authenticator, authorizer
        self._tls = tls
        self._io_thread = io_thread
        self._on_recovery = on_recovery
        self._notifier = Notifier(self.settings.event_buffer)
        self._io: IOHub | None = None
        self._node: Node | None = None
        #: The open HTTP ports: "status" and "management".
        self._http: dict[str, HTTPServer] = {}
        self._starting_or_stopping = Semaphore()  # taken on the hub only

    @classmethod
    def in_memory(cls, **options: Any) -> Broker:
        """A broker that writes no file, and forgets everything when it stops."""
        return cls(None, **options)

    def __repr__(self) -> str:
        where = "in memory" if self.data_dir is None else f"in {self.data_dir}"
        return f"<Broker {where}, {'at ' + self.url if self._node else 'stopped'}>"

    # Addresses

    @property
    def url(self) -> str:
        """Where clients connect. It holds no login, which to a client means guest."""
        return self.tls_url if self.port is None else self._url("amqp", self.port)

    @property
    def tls_url(self) -> str:
        if self.tls_port is None:
            raise BrokerError("this broker has no TLS port; give it tls=BrokerTLS(...)")
        return self._url("amqps", self.tls_port)

    @property
    def status_url(self) -> str:
        return self._http_url("status")

    @property
    def management_url(self) -> str:
        """The API's paths follow it, from `api/` on. It holds no login."""
        return self._http_url("management")

    def _http_url(self, kind: str) -> str:
        server = self._http.get(kind)
        if server is None:
            raise BrokerError(f"no {kind} port is open; give the broker {kind}_port=, and start it")
        return f"{server.scheme}://{_address(server.host, server.port)}/"

    def _url(self, scheme: str, port: int) -> str:
        if not port:
            raise BrokerError("the broker picks its port when it starts; start it first")
        return f"{scheme}://{_address(self.settings.host, port)}/%2F"

    # Starting and stopping

    def start(self) -> None:
        """Recover what was stored, then open the ports."""
        if self._node is None:
            self._io = io_hub(self._io_thread)
        assert self._io is not None
        self._io.run(self._start, self._io)

    def _start(self, io: IOHub) -> None:
        with self._starting_or_stopping:
            if self._node is not None:
                raise BrokerError("the broker is running already")
            given, self._given = self._given or self._read_given(), None
            rules = self.settings.handshake_timeout, self.settings.allow_remote_guest
            access = AccessControl(Registry(), *self._judges, *rules)
            node = Node(io, self.settings, access, self._notifier.emitter)
            try:
                node.recover(self.data_dir, given, self._report_recovery)
                if self.status_port is not None:
                    self._open_status(node, self.status_port)
                if self.tls_port is not None:
                    self.tls_port = node.listen(self.tls_port, self._tls)
                if self.port is not None:
                    self.port = node.listen(self.port)
                if self.management_port is not None:
                    self._open_management(node, self.management_port)
            except BaseException:
                self._close_http()
                node.stop()
                raise
            self._node = node
            _running.add(self)

    def _report_recovery(self, done: int, total: int) -> None:
        """Only the start waits for the user's function, and what that raises ends the start."""
        if self._on_recovery is not None:
            call_elsewhere(spawn_worker, partial(self._on_recovery, done, total))

    def _read_given(self, pause: Pause = no_pause) -> Definitions:
        from_file = Definitions() if self._source is None else read(self._source, pause)
        return from_file.with_options(self._vhosts, self._users)

    def reload_definitions(self) -> None:
        """Read the definitions file again, as a start would. A bad one changes nothing."""

        def reload(node: Node) -> None:
            loading.reload(node.administration, self._read_given(node.give_way), node.give_way)
            try:
                wait_for_sync(node.services.store)
            except Refusal as refusal:
                raise BrokerError(refusal.detail) from None

        self._on_hub(reload)

    def reload_certificates(self) -> None:
        """Read the TLS files again, for connections to come. A bad one changes nothing."""

        def reload(node: Node) -> None:
            if self._tls is None:
                raise BrokerError("this broker has no TLS port; give it tls=BrokerTLS(...)")
            context = self._tls.context()
            for server in self._http.values():
                server.reload_certificate(self._tls)
            node.tls_context = context

        self._on_hub(reload)

    def _open_status(self, node: Node, port: int) -> None:
        from amqpg.broker.http.site import StatusServer  # HTTP and Prometheus cost megabytes

        host, names = self._status_host, self._status_names
        self._http["status"] = StatusServer(node, self._notifier, host, port, names, self._tls)
        self.status_port = self._http["status"].port

    def _open_management(self, node: Node, port: int) -> None:
        from amqpg.broker.http.api import ManagementServer

        host, others = self._management_host, {"amqp": self.port, "amqp/ssl": self.tls_port}
        self._http["management"] = ManagementServer(node, host, port, self._tls, others)
        self.management_port = self._http["management"].port

    def _close_http(self) -> None:
        servers, self._http = self._http.values(), {}
        for server in servers:
            server.close()
        for server in servers:
            server.join()

    def stop(self) -> None:
        """Close every client with 320, sync the store and free the ports. Harmless when stopped."""
        if self._io is not None and self in _running:
            self._io.run(self._stop)

    def _stop(self) -> None:
        with self._starting_or_stopping:
            node, self._node = self._node, None
            if node is not None:
                try:
                    node.context.log.info("stopping; open connections: %d", node.context.opened)
                    self._close_http()
                    node.stop()
                    node.context.log.info("stopped")
                finally:
                    _running.remove(self)
                    self._notifier.finish(self.settings.close_timeout)

    def restart(self) -> None:
        """Stop, and start again on the same ports."""
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _abandon(self) -> None:
        node, self._node, self._io = self._node, None, None
        self._starting_or_stopping = Semaphore()
        while self._http:
            self._http.popitem()[1].close()
        if node is not None:
            self._notifier.abandon()
            self._notifier = Notifier(self.settings.event_buffer)
            node.abandon()

    # Watching

    def subscribe(
        self, handler: Callable[[Event], object], kinds: Iterable[Kind | str] | None = None
    ) -> Subscription:
        """Call `handler` with every event, or with those of the given kinds, in order."""
        return self._notifier.add(handler, kinds)

    def stats(self) -> dict[str, Any]:
        """Counts and listings of everything in the broker, as data that JSON can hold."""
        return self._on_hub(lambda node: Stats(node, self._notifier).snapshot())

    def export_definitions(self) -> dict[str, Any]:
        """Vhosts, users, policies and topology as data for `json.dump`, in RabbitMQ's format.

        The guest that stands in when no users are given is left out: an import would reset the
        password of RabbitMQ's own guest.
        """

        def export(node: Node) -> dict[str, Any]:
            sections = loading.export_all(node.administration, False, node.give_way)
            return {name: list(entries) for name, entries in sections.items()}

        return self._on_hub(export)

    def peek(self, queue: str, vhost: str = "/") -> list[QueuedMessage]:
        """A queue's ready messages, front first, left as they are. It loads them all."""

        def browse(node: Node) -> list[QueuedMessage]:
            host = node.context.vhosts.get(vhost)
            if host is None or queue not in host.queues:
                raise BrokerError(f"no queue {queue!r} in vhost {vhost!r}")
            messages = ((entry.message, entry.redelivered) for entry in host.queues[queue].browse())
            return [
                QueuedMessage(m.exchange, m.routing_key, m.body, decode_header(m.header)[1], again)
                for m, again in messages
                if m is not None
            ]

        return self._on_hub(browse)

    # Making trouble, for tests and maintenance

    def close_connections(self, reason: str = "closed by the broker's operator") -> None:
        """Close every client with 320. They are free to connect again."""
        self._on_hub(lambda node: node.close_connections(reason))

    def raise_alarm(self, reason: str = "low on memory") -> None:
        """Pause publishers until `clear_alarm`."""
        self._on_hub(lambda node: node.alarms.set("manual", reason))

    def clear_alarm(self) -> None:
        self._on_hub(lambda node: node.alarms.set("manual", None))

    def _on_hub(self, action: Callable[[Node], T]) -> T:
        def act() -> T:
            if self._node is None:
                raise BrokerError("the broker is not running")
            return action(self._node)

        return self._io.run(act) if self._io and self._node else act()


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _address(host: str, port: int) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


#: The running brokers. This keeps them from being collected, and lets a forked child find them.
_running: set[Broker] = set()


def _abandon_all() -> None:
    """A forked child never serves its parent's clients, or touches its store."""
    for broker in _running:
        broker._abandon()
    _running.clear()


after_fork_in_child(_abandon_all)
