"""A running broker, from recovery to the last closed socket. All of it lives on one hub."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gevent
from gevent.pool import Group

from amqpg.broker.access.control import AccessControl
from amqpg.broker.access.quotas import Quotas
from amqpg.broker.alarms import CHECK_INTERVAL, Alarms, Resources, default_memory_limit
from amqpg.broker.definitions import Definitions
from amqpg.broker.listener import Listener, listen
from amqpg.broker.model.budget import Budget
from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.events import Kind, StoreEvent
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import Store
from amqpg.broker.model.timers import Timers
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.operations import loading
from amqpg.broker.operations.administration import Administration, Clients
from amqpg.broker.operations.operator import Operator
from amqpg.broker.protocol.arrivals import Arrivals
from amqpg.broker.protocol.connection import Connection
from amqpg.broker.protocol.context import Context
from amqpg.broker.settings import Settings
from amqpg.broker.store import open_store
from amqpg.broker.tls import BrokerTLS
from amqpg.codec.replies import Reply
from amqpg.net.hub import IOHub, let_others_run
from amqpg.net.timer import LoopTimer

if TYPE_CHECKING:
    from ssl import SSLContext

#: Acks that have not ended a memory alarm by then may be behind a publish on which it blocks.
_LOOKS_AWAITING_ACKS = 5


class Node(Clients):
    def __init__(
        self, io: IOHub, settings: Settings, access: AccessControl, events: Emitter
    ) -> None:
        self.io = io
        self.started_at = time.time()
        # Freeing one large block teaches glibc to keep freed memory of that order. Otherwise each
        # large message is faulted in page by page, which costs more than all its copying.
        bytes(4 << 20)
        self._epoch = 0.0
        self._has_directory = False
        #: Every accepted socket, logged in or not, by its id.
        self.connections: dict[int, Connection] = {}
        self._greenlets = Group()
        self._listeners: list[Listener] = []
        #: Their numbers, by the scheme of their URLs.
        self.ports: dict[str, int] = {}
        #: For the next connection to the TLS port.
        self.tls_context: SSLContext | None = None
        timers = Timers(self._clock, self._wake_at)
        self._model_timer = LoopTimer(timers.run_due)
        self._resource_timer = LoopTimer(self._look_around)
        self._memory_limit = settings.memory_limit or default_memory_limit()
        self._looks_over_limit = 0
        self._read_since_measuring = 0
        budget = Budget(self._memory_limit)
        self.services = Services(Store(), timers, events, settings.max_queue_length, budget)
        self.alarms = Alarms(events, self._on_alarm)
        quotas = Quotas(access.registry)
        self.context = Context(
            settings,
            access,
            self.services,
            self.alarms,
            self._is_full,
            quotas,
            Arrivals(budget),
            self._count_read,
        )
        self.administration = Administration(self.services, access, self.context.vhosts, self)

    def recover(
        self,
        directory: Path | None,
        given: Definitions,
        on_progress: Callable[[int, int], None] | None,
    ) -> None:
        settings = self.context.settings
        if directory is not None:
            self._has_directory = True
            self.services.store = open_store(
                directory,
                io=self.io,
                max_bytes=settings.max_store_bytes,
                budget=self.services.budget,
                on_flush=partial(self.services.events.emit, StoreEvent, Kind.STORE_FLUSHED),
                on_progress=on_progress,
            )
        # Starting from the time of day makes downtime count toward TTLs. From then on the clock is
        # monotonic, and the store notes how far from it the time of day has been set.
        self._epoch = time.time() - time.monotonic() + self.services.store.clock_lead / 1000
        found = self.services.store.topology()
        loading.start(self.administration, given, found)
        self.resources = Resources(
            self.alarms, self._memory_limit, directory, settings.disk_free_limit
        )
        self.resources.check()
        self._resource_timer.start(CHECK_INTERVAL, repeat=True)

    def listen(self, port: int, tls: BrokerTLS | None = None) -> int:
        """Open a port, and return its number."""
        by_certificate = tls is not None and tls.login_by_certificate
        if tls is not None:
            self.tls_context = tls.context()
        serve = partial(self._serve, tls is not None, by_certificate)
        listener = Listener(listen(self.context.settings.host, port), serve, self._greenlets.spawn)
        self._listeners.append(listener)
        listener.start()
        self.ports["amqp" if tls is None else "amqps"] = listener.port
        return listener.port

    def _serve(self, is_tls: bool, by_certificate: bool, socket: Any, peer: Any) -> None:
        if not self.context.stopping:
            connection = Connection(self.context, socket, peer)
            self.connections[connection.client.id] = connection
            try:
                connection.serve(self.tls_context if is_tls else None, by_certificate)
            finally:
                del self.connections[connection.client.id]

    def _is_full(self) -> bool:
        context = self.context
        return context.opened >= context.settings.max_connections or any(
            listener.is_full for listener in self._listeners
        )

    def give_way(self) -> None:
        """For long work outside any connection."""
        if self.services.scheduler.is_overdue():
            let_others_run()
            self.services.scheduler.begin_slice()

    def operator(self, user: str, give_way: Pause) -> Operator:
        return Operator(self.administration, user, give_way)

    def close_connections(
        self,
        reason: str,
        *,
        id: int | None = None,
        user: str | None = None,
        vhost: str | None = None,
    ) -> None:
        refusal = Refusal(Reply.CONNECTION_FORCED, reason)
        connections = [
            each
            for each in self.connections.values()
            if id in (None, each.client.id)
            and user in (None, each.client.user)
            and (vhost is None or (each.client.opened and each.client.vhost.name == vhost))
        ]
        for connection in connections:  # first, or one's messages would be delivered to the next
            connection.client.closing = True
        for connection in connections:
            connection.close(refusal)

    def check_timeouts(self, vhost: VirtualHost, pause: Pause) -> None:
        for connection in paced(self.connections.values(), pause):
            if connection.client.opened and connection.client.vhost is vhost:
                for channel in paced(connection.channels.values(), pause):
                    channel.deliveries.timeouts.check()

    def stop(self) -> None:
        # Publishers that left during an alarm cannot be told to send their messages again.
        blocked = [each for each in self.connections.values() if each.client.blocked]
        gone: list[Any] = [each.greenlet for each in blocked if each.client.resume_if_gone()]
        gevent.joinall(gone, self.context.settings.close_timeout)
        self._halt()
        self.close_connections("broker forced connection closure with reason 'shutdown'")
        self._greenlets.join(self.context.settings.close_timeout)
        self._greenlets.kill()
        self._finish_dead_letters()
        self.services.close()

    def _finish_dead_letters(self) -> None:
        """Most can wait for the next start, but not those of transient or exclusive queues."""
        vhosts = list(self.context.vhosts.values())
        deadline = time.monotonic() + self.context.settings.close_timeout
        while self._has_directory and any(each.dead_letters.would_lose_some() for each in vhosts):
            if time.monotonic() > deadline:
                self.context.log.warning("dropping dead letters of transient or exclusive queues")
                return
            self.services.timers.run_due()
            gevent.sleep(0.001)

    def abandon(self) -> None:
        """In a forked child: let go of every descriptor, sending and writing nothing."""
        self._halt()
        for connection in list(self.connections.values()):
            connection.client.abort("the process forked")
        self.services.store.abandon()

    def _halt(self) -> None:
        self.context.stopping = True
        for listener in self._listeners:
            listener.close()
        self._resource_timer.cancel()
        self._model_timer.cancel()

    def _look_around(self) -> None:
        budget = self.services.budget
        budget.share_among(self.context.opened)
        is_over = self.resources.memory - budget.held_by_transactions() > self._memory_limit
        self._looks_over_limit = self._looks_over_limit + 1 if is_over else 0
        self._measure()
        self.services.store.look_around("memory" in self.alarms.raised)

    def _count_read(self, size: int) -> None:
        self._read_since_measuring += size
        if self._read_since_measuring > self._memory_limit // 8:
            self._measure()

    def _measure(self) -> None:
        self._read_since_measuring = 0
        excused = self.services.budget.held_by_transactions()
        if self._looks_over_limit > _LOOKS_AWAITING_ACKS:
            # A blocked client may be stuck in a write, and read nothing until that ends.
            blocked = [each.client for each in self.connections.values() if each.client.blocked]
            unsent = sum([max(each.transport.pending, each.oversized) for each in blocked])
            excused = self.services.budget.held_by_clients() + unsent
        self.resources.check(excused)

    def _on_alarm(self) -> None:
        for connection in self.connections.values():
            connection.client.on_alarm()

    def _clock(self) -> int:
        return int((self._epoch + time.monotonic()) * 1000)

    def _wake_at(self, deadline: int) -> None:
        if not self.context.stopping:
            self._model_timer.start((deadline - self._clock()) / 1000)
