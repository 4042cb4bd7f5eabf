"""From a model to what `rabbitmqctl import_definitions` takes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict
from itertools import chain
from typing import Any

from amqpg.broker.access.users import Permissions, User
from amqpg.broker.definitions.terms import HASHING, is_server_named, refuse, title
from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.model.vhost import PREDECLARED, VirtualHost

_Spec = ExchangeSpec | QueueSpec | BindingSpec
_encode_strictly = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def export(vhosts: Collection[VirtualHost], users: Iterable[User]) -> dict[str, Any]:
    """All but what belongs to one client: exclusive and server-named queues, and their bindings."""
    return {name: list(rows) for name, rows in export_lazily(vhosts, users, no_pause).items()}


def export_lazily(
    vhosts: Collection[VirtualHost], users: Iterable[User], pause: Pause
) -> dict[str, Iterator[dict[str, Any]]]:
    """Like `export`, but each entry is made when it is asked for, after a call of `pause`."""
    names = [vhost.name for vhost in vhosts]
    topology = Topology()
    for vhost in vhosts:
        _collect(vhost, topology, pause)
    everything: Iterable[_Spec] = chain(topology.exchanges, topology.queues, topology.bindings)
    odd = [spec for spec in paced(everything, pause) if _odd(spec)]
    refuse(
        "export the definitions",
        [f"{title(s)} has a name or argument that JSON cannot hold" for s in paced(odd, pause)],
    )
    users = list(users)
    return {
        "vhosts": ({"name": name} for name in names),
        "users": (
            {
                "name": user.name,
                "password_hash": user.password_hash,
                "hashing_algorithm": HASHING + user.algorithm,
                "tags": list(user.tags),
            }
            for user in users
        ),
        "permissions": (
            {"user": user.name, "vhost": name, **asdict(permissions)}
            for user in users
            for name in names
            if (permissions := _permissions(user, name))
        ),
        "exchanges": map(_entry, paced(topology.exchanges, pause)),
        "queues": map(_entry, paced(topology.queues, pause)),
        "bindings": map(_entry, paced(topology.bindings, pause)),
    }


def _collect(vhost: VirtualHost, topology: Topology, pause: Pause) -> None:
    """Take only bindings whose ends are taken too, whatever changes during a pause."""
    exchanges = dict(vhost.exchanges)
    specs = (queue.spec for queue in paced(vhost.queues.values(), pause))
    queues = {q.name: q for q in specs if not q.exclusive and not is_server_named(q)}
    topology.queues.extend(queues.values())
    for exchange in paced(exchanges.values(), pause):
        if exchange.spec.name not in PREDECLARED:
            topology.exchanges.append(exchange.spec)
        for binding in paced(exchange.bindings.values(), pause):
            spec = binding.spec
            taken = spec.destination in (exchanges if spec.to_exchange else queues)
            if taken and not binding.destination.deleted:
                topology.bindings.append(spec)


def _entry(spec: _Spec) -> dict[str, Any]:
    entry = {name: getattr(spec, name) for name in spec.__dataclass_fields__}
    entry["arguments"] = deepcopy(spec.arguments) if spec.arguments else {}
    entry.pop("exclusive", None)
    if "to_exchange" in entry:
        entry["destination_type"] = "exchange" if entry.pop("to_exchange") else "queue"
    return entry


def _permissions(user: User, vhost: str) -> Permissions | None:
    everything = Permissions(".*", ".*", ".*")
    return everything if user.permissions is None else user.permissions.get(vhost)


def _odd(spec: _Spec) -> bool:
    """Whether it holds bytes, a decimal, a timestamp, NaN, or text that is not UTF-8."""
    try:
        _encode_strictly(_entry(spec)).encode()
    except (TypeError, ValueError):
        return True
    return False
