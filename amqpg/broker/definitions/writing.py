"""From a model to what `rabbitmqctl import_definitions` takes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any

from amqpg.broker.definitions.checking import is_server_named, refuse, title
from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.registry import KEY_FIELDS, Definition
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.model.vhost import PREDECLARED, VirtualHost

Sections = dict[str, Iterator[dict[str, Any]]]
_Spec = ExchangeSpec | QueueSpec | BindingSpec
_encode_strictly = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def export(
    vhosts: Collection[VirtualHost], definitions: Iterable[Definition], pause: Pause
) -> Sections:
    """All but what belongs to one client: exclusive and server-named queues, and their bindings.

    A spec's entry is made only when it is asked for.
    """
    topology = Topology()
    for vhost in vhosts:
        _collect(vhost, topology, pause)
    everything: Iterable[_Spec] = chain(topology.exchanges, topology.queues, topology.bindings)
    odd = [spec for spec in paced(everything, pause) if _odd(spec)]
    refuse(
        "export the definitions",
        [f"{title(s)} has a name or argument that JSON cannot hold" for s in paced(odd, pause)],
    )
    return {
        **{name: iter(entries) for name, entries in _sections(definitions, pause).items()},
        "exchanges": map(_entry, paced(topology.exchanges, pause)),
        "queues": map(_entry, paced(topology.queues, pause)),
        "bindings": map(_entry, paced(topology.bindings, pause)),
    }


def _sections(definitions: Iterable[Definition], pause: Pause) -> dict[str, list[dict[str, Any]]]:
    """RabbitMQ has a user's limits inside the user, and operators' settings as parameters."""
    sections: dict[str, list[dict[str, Any]]] = {name: [] for name in KEY_FIELDS}
    for definition in paced(definitions, pause):
        sections[definition.section].append(deepcopy(dict(definition.entry)))
    del sections["deleted_users"]
    for vhost in sections["vhosts"]:
        metadata = {key: vhost.pop(key) for key in ("description", "tags", "default_queue_type")}
        if metadata := {k: v for k, v in metadata.items() if v and v != "undefined"}:
            vhost["metadata"] = metadata
    users = {user["name"]: user for user in sections["users"]}
    for limit in sections.pop("user_limits"):
        users[limit["user"]].setdefault("limits", {})[limit["name"]] = limit["value"]
    limits: dict[str, dict[str, int]] = {}
    for limit in sections.pop("vhost_limits"):
        limits.setdefault(limit["vhost"], {})[limit["name"]] = limit["value"]
    sections["parameters"] = [
        {"vhost": vhost, "component": "vhost-limits", "name": "limits", "value": value}
        for vhost, value in limits.items()
    ] + [
        {"vhost": p.pop("vhost"), "component": "operator_policy", "name": p.pop("name"), "value": p}
        for p in sections.pop("operator_policies")
    ]
    return sections


def _collect(vhost: VirtualHost, topology: Topology, pause: Pause) -> None:
    """Take only bindings whose ends are taken too, whatever changes during a pause."""
    exchanges = dict(vhost.exchanges)
    specs = (queue.spec for queue in paced(vhost.queues.values(), pause))
    queues = {q.name: q for q in specs if not q.exclusive and not is_server_named(q)}
    typed = vhost.default_queue_type == "quorum"
    topology.queues.extend(_with_type(q) if typed else q for q in paced(queues.values(), pause))
    for exchange in paced(exchanges.values(), pause):
        if exchange.spec.name not in PREDECLARED and not _is_marker(exchange):
            topology.exchanges.append(exchange.spec)
        for binding in paced(exchange.bindings.values(), pause):
            spec = binding.spec
            taken = spec.destination in (exchanges if spec.to_exchange else queues)
            if taken and not binding.destination.deleted:
                topology.bindings.append(spec)


def _is_marker(exchange: Exchange) -> bool:
    """Whether it can take no message and does not last. Outbox relays know their broker by one."""
    spec = exchange.spec
    return spec.internal and not (spec.durable or exchange.bindings or exchange.incoming)


def _entry(spec: _Spec) -> dict[str, Any]:
    entry = {name: getattr(spec, name) for name in spec.__dataclass_fields__}
    entry["arguments"] = deepcopy(spec.arguments) if spec.arguments else {}
    entry.pop("exclusive", None)
    if "to_exchange" in entry:
        entry["destination_type"] = "exchange" if entry.pop("to_exchange") else "queue"
    return entry


def _with_type(spec: QueueSpec) -> QueueSpec:
    """Where quorum is the default, an import must be told that a queue is classic."""
    return replace(spec, arguments={"x-queue-type": "classic"} | spec.arguments)


def _odd(spec: _Spec) -> bool:
    """Whether it holds bytes, a decimal, a timestamp, NaN, or text that is not UTF-8."""
    try:
        _encode_strictly(_entry(spec)).encode()
    except (TypeError, ValueError):
        return True
    return False
