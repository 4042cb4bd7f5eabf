"""From a model to what `rabbitmqctl import_definitions` takes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict
from typing import Any

from amqpg.broker.access.users import Permissions, User
from amqpg.broker.definitions.terms import HASHING, is_server_named, refuse, title
from amqpg.broker.model.storage import Topology
from amqpg.broker.model.vhost import PREDECLARED, VirtualHost


def export(vhosts: Collection[VirtualHost], users: Iterable[User]) -> dict[str, Any]:
    """All but what belongs to one client: exclusive and server-named queues, and their bindings."""
    names = [vhost.name for vhost in vhosts]
    topology = Topology()
    for vhost in vhosts:
        specs = (queue.spec for queue in vhost.queues.values())
        queues = {q.name: q for q in specs if not q.exclusive and not is_server_named(q)}
        topology.queues.extend(queues.values())
        for name, exchange in vhost.exchanges.items():
            if name not in PREDECLARED:
                topology.exchanges.append(exchange.spec)
            bindings = (b.spec for b in exchange.bindings.values() if not b.destination.deleted)
            topology.bindings.extend(
                b for b in bindings if b.to_exchange or b.destination in queues
            )
    everything: list[Any] = [*topology.exchanges, *topology.queues, *topology.bindings]
    refuse(
        "export the definitions",
        [f"{title(s)} has a name or argument that JSON cannot hold" for s in everything if _odd(s)],
    )
    users = list(users)
    return {
        "vhosts": [{"name": name} for name in names],
        "users": [
            {
                "name": user.name,
                "password_hash": user.password_hash,
                "hashing_algorithm": HASHING + user.algorithm,
                "tags": list(user.tags),
            }
            for user in users
        ],
        "permissions": [
            {"user": user.name, "vhost": name, **asdict(permissions)}
            for user in users
            for name in names
            if (permissions := _permissions(user, name))
        ],
        "exchanges": [asdict(spec) for spec in topology.exchanges],
        "queues": [_without(asdict(spec), "exclusive") for spec in topology.queues],
        "bindings": [
            _without(asdict(spec), "to_exchange")
            | {"destination_type": "exchange" if spec.to_exchange else "queue"}
            for spec in topology.bindings
        ],
    }


def _permissions(user: User, vhost: str) -> Permissions | None:
    everything = Permissions(".*", ".*", ".*")
    return everything if user.permissions is None else user.permissions.get(vhost)


def _without(entry: dict[str, Any], key: str) -> dict[str, Any]:
    del entry[key]
    return entry


def _odd(spec: Any) -> bool:
    """Whether it holds bytes, a decimal, a timestamp, NaN, or text that is not UTF-8."""
    try:
        json.dumps(asdict(spec), ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        return True
    return False
