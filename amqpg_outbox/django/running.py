"""The relays and subscribers that the settings and the handlers describe."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, cast

import gevent
import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.backends.signals import connection_created
from django.utils.module_loading import import_string
from gevent import monkey

import amqpg
from amqpg_outbox.django import conf, handlers
from amqpg_outbox.django.engines import create_engine, wait_cooperatively
from amqpg_outbox.errors import SetupError
from amqpg_outbox.relay.relay import Relay
from amqpg_outbox.relay.sinks import AmqpSink
from amqpg_outbox.subscriber.subscriber import Subscriber

_HOOKS = ("on_dead", "message_id", "decode")


def services(
    *, relays: bool = True, queues: Collection[str] | None = None
) -> dict[str, Callable[[], Relay | Subscriber]]:
    """By name, a function that makes each. `queues` chooses among the subscribers."""
    settings = conf.current()
    for queue in (*(queues or ()), *settings.subscribers):
        if queue not in handlers.queues:
            raise ImproperlyConfigured(
                f"no @subscribe names the queue {queue!r}; those in the apps' subscribers.py name "
                f"{', '.join(handlers.queues) or 'none'}"
            )
    connection = settings.connect()

    def make_subscriber(queue: str) -> Callable[[], Subscriber]:
        return lambda: subscriber(queue, connection)

    def make_relay(alias: str) -> Callable[[], Relay]:
        return lambda: relay(alias, connection)

    chosen = handlers.queues if queues is None else queues
    return {
        **{f"subscriber {queue}": make_subscriber(queue) for queue in chosen},
        **{f"relay {alias}": make_relay(alias) for alias in settings.aliases if relays},
    }


class _DeclaringSink(AmqpSink):
    """Declares the project's queues first, or the first events of a deploy might find none."""

    def __init__(self, connection: amqpg.Connection) -> None:
        super().__init__(connection, conf.current().exchange)
        self._undeclared = [subscriber(queue, connection) for queue in handlers.queues]

    def open(self) -> None:
        super().open()
        while self._undeclared:
            self._undeclared[-1].declare()
            self._undeclared.pop()


class _Subscriber(Subscriber):
    """Its engine is its own, so it closes that one's connections when it ends."""

    def _begin(self, stopping: amqpg.Signal) -> None:
        super()._begin(stopping)
        workers = list(self._ended)

        def dispose() -> None:
            for ended in workers:
                ended.wait()
            cast(sa.Engine, self._engine).dispose()

        self._spawn(dispose)


def relay(alias: str, connection: amqpg.Connection) -> Relay:
    settings, sink = conf.current(), _DeclaringSink(connection)
    return Relay(settings.outbox, create_engine(alias), sink, **settings.relay)


def subscriber(queue: str, connection: amqpg.Connection) -> Subscriber:
    if monkey.is_module_patched("socket"):
        _require_a_connection_for_each_greenlet()
        connection_created.connect(wait_cooperatively)
        for each in connections.all(initialized_only=True):
            wait_cooperatively(each)
    settings, (alias, router) = conf.current(), handlers.queues[queue]
    options: dict[str, Any] = {"exchange": settings.exchange} | settings.subscribers.get(queue, {})
    for name in _HOOKS:
        if isinstance(options.get(name), str):
            options[name] = import_string(options[name])
    return _Subscriber(
        settings.inbox,
        create_engine(alias, pooled=True),
        connection,
        router,
        queue=queue,
        context=handlers.attempt,
        **options,
    )


def _require_a_connection_for_each_greenlet() -> None:
    """Otherwise handlers and requests would write in each other's transactions."""
    ours = connections["default"]
    if gevent.spawn(lambda: connections["default"]).get() is ours:
        raise SetupError(
            "django.db was imported before gevent patched the process, so all greenlets "
            "share one connection; call gevent.monkey.patch_all() at the top of manage.py, "
            "or with gunicorn --preload, of gunicorn.conf.py"
        )
