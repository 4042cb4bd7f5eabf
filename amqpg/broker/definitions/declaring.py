"""Adding what the definitions hold to a model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from amqpg.broker.definitions.terms import refuse, title
from amqpg.broker.model.events import Emitter
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Store, Topology
from amqpg.broker.model.timers import Timers
from amqpg.broker.model.vhost import VirtualHost

log = logging.getLogger("amqpg.broker")


def rehearse(wanted: Topology, names: Iterable[str], stored: Topology) -> dict[str, VirtualHost]:
    """Declare `wanted` beside `stored` in a model that keeps nothing, so a refusal changes nothing.

    Returns that model.
    """
    services = Services(Store(), Timers(lambda: 0, lambda _: None), Emitter(lambda _: None))
    vhosts = {name: VirtualHost(name, services) for name in names}
    for vhost in vhosts.values():
        vhost.restore(stored)
    for binding in declare(wanted, vhosts):
        # An export lists the bindings of exclusive queues, though not the queues.
        text = "definitions: skipping the binding from %r to %r, since vhost %r has no such queue"
        log.warning(text, binding.source, binding.destination, binding.vhost)
    return vhosts


def declare(wanted: Topology, vhosts: Mapping[str, VirtualHost]) -> list[BindingSpec]:
    """Add what is missing. Returns the bindings that were skipped, for want of their queue."""
    problems, skipped = [], []
    specs: list[Any] = [*wanted.exchanges, *wanted.queues, *wanted.bindings]
    for spec in specs:
        vhost = vhosts.get(spec.vhost)
        try:
            if vhost is None:
                problems.append(f"vhost {spec.vhost!r} is used, but is not among the vhosts")
            elif isinstance(spec, ExchangeSpec):
                vhost.declare_exchange(spec)
            elif isinstance(spec, QueueSpec):
                vhost.declare_queue(spec, None)
            elif not spec.to_exchange and spec.destination not in vhost.queues:
                skipped.append(spec)
            else:
                vhost.bind(spec, None)
        except Refusal as refusal:
            reason = str(refusal).partition(" - ")[2]
            if reason.startswith("no exchange"):
                reason += " (RabbitMQ leaves internal exchanges out of its export)"
            problems.append(f"{title(spec)}: {reason}")
    refuse("declare the definitions", list(dict.fromkeys(problems)))
    return skipped
