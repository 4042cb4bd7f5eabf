"""What a migration will import, and what stands in its way. Making a plan changes nothing."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from amqpg.cli.api import API, path
from amqpg.cli.terminal import counted

Entry = dict[str, Any]

_SECTIONS = (
    "vhosts users permissions topic_permissions parameters global_parameters policies"
    " exchanges queues bindings"
)
_OF_ONE_CLUSTER = ("cluster_name", "internal_cluster_id", "imported_definition_hash_value")
#: RabbitMQ 4's default. The API does not tell a broker's own limit.
_LARGEST_BODY = 16 * 2**20
_MOST_LOOKED_AT = 100_000


@dataclass
class Plan:
    definitions: dict[str, list[Entry]]
    #: The source's queues and exchanges as its API lists them, by vhost and name.
    queues: dict[tuple[str, str], Entry]
    exchanges: dict[tuple[str, str], Entry]
    source_is_amqpg: bool
    #: The destination's, or () for amqpg's broker.
    rabbitmq_version: tuple[int, ...]
    #: Each of these stops the migration before it has changed anything.
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Of the destination's vhosts, those whose default queue type is to be quorum.
    quorum_vhosts: list[Entry] = field(default_factory=list)

    def names(self, section: str, vhost: str) -> list[str]:
        return [entry["name"] for entry in self.definitions[section] if entry["vhost"] == vhost]


def title(kind: str, entry: Entry) -> str:
    return f"{kind} {entry['name']!r} in vhost {entry['vhost']!r}"


def by_name(entries: list[Entry]) -> dict[tuple[str, str], Entry]:
    return {(entry["vhost"], entry["name"]): entry for entry in entries}


def make_plan(source: API, destination: API, mover: str) -> Plan:
    """`mover` is the user who will publish to the destination."""
    exported = source.get("definitions")
    definitions = {name: list(exported.get(name) or ()) for name in _SECTIONS.split()}
    for section in "exchanges", "queues", "bindings":
        for entry in definitions[section]:
            entry["arguments"] = entry.get("arguments") or {}
    definitions["global_parameters"] = [
        each for each in definitions["global_parameters"] if each["name"] not in _OF_ONE_CLUSTER
    ]
    plan = Plan(
        definitions,
        by_name(source.get("queues")),
        by_name(source.get("exchanges")),
        not _rabbitmq_version(source),
        _rabbitmq_version(destination),
    )
    _choose_users(plan, destination, mover)
    _choose_topology(plan)
    return plan


def _rabbitmq_version(api: API) -> tuple[int, ...]:
    overview = api.get("overview")
    if overview.get("product_name") == "amqpg":
        return ()
    return tuple(map(int, re.findall("[0-9]+", overview["rabbitmq_version"])[:2]))


def _choose_users(plan: Plan, destination: API, mover: str) -> None:
    """An import would overwrite the destination's own users, perhaps the one that is importing."""
    definitions = plan.definitions
    present = {user["name"] for user in destination.get("users")}
    for name in sorted(present & {user["name"] for user in definitions["users"]} - {"guest"}):
        plan.notes.append(f"user {name!r} exists at the destination, and keeps its password there")
    # A broker that has been rid of guest must not get it back.
    definitions["users"] = [u for u in definitions["users"] if u["name"] not in {*present, "guest"}]
    known = present | {user["name"] for user in definitions["users"]}
    granted = {(each["vhost"], each["user"]) for each in destination.get("permissions")}
    definitions["topic_permissions"] = [
        each for each in definitions["topic_permissions"] if each["user"] in known
    ]
    definitions["permissions"] = [
        each
        for each in definitions["permissions"]
        if each["user"] in known and (each["vhost"], each["user"]) not in granted
    ]
    granted |= {(each["vhost"], each["user"]) for each in definitions["permissions"]}
    for vhost in (each["name"] for each in definitions["vhosts"]):
        if mover in known and (vhost, mover) not in granted:
            everything = dict.fromkeys(["configure", "write", "read"], ".*")
            definitions["permissions"].append({"user": mover, "vhost": vhost, **everything})
            plan.notes.append(f"user {mover!r} gets every permission in vhost {vhost!r}")


def _choose_topology(plan: Plan) -> None:
    definitions = plan.definitions
    queues = by_name(
        [each for each in definitions["queues"] if not each["name"].startswith("amq.")]
    )
    for key, queue in list(queues.items()):
        is_empty = not plan.queues.get(key, {}).get("messages")
        if plan.rabbitmq_version >= (4, 3) and not queue["durable"] and is_empty:
            plan.notes.append(f"{title('queue', queue)} is left out: it is transient, and empty")
            del queues[key]
    definitions["queues"] = list(queues.values())
    definitions["bindings"] = [
        each
        for each in definitions["bindings"]
        if each["destination_type"] != "queue" or (each["vhost"], each["destination"]) in queues
    ]
    # RabbitMQ's export leaves out internal exchanges, but not their bindings.
    exchanges = by_name(definitions["exchanges"])
    for key, row in plan.exchanges.items():
        if row["internal"] and row["durable"] and not row["name"].startswith("amq."):
            fields = "vhost", "name", "type", "durable", "auto_delete", "internal", "arguments"
            exchanges.setdefault(key, {name: row[name] for name in fields})
    definitions["exchanges"] = list(exchanges.values())


def find_refusals(plan: Plan, source: API, destination: API) -> None:
    types = {each["name"] for each in destination.get("overview")["exchange_types"]}
    present = by_name(destination.get("exchanges"))
    for key, exchange in by_name(plan.definitions["exchanges"]).items():
        subject, kind = title("exchange", exchange), exchange["type"]
        if kind not in types:
            plan.refusals.append(f"{subject}: the destination lacks the type {kind}, or its plugin")
        elif key in present and present[key]["type"] != kind:
            plan.refusals.append(f"{subject} exists at the destination with another type")
    present = by_name(destination.get("queues"))
    for key, queue in by_name(plan.definitions["queues"]).items():
        problem = _queue_problem(queue, plan.rabbitmq_version)
        if not problem and key in present and _essence(present[key]) != _essence(queue):
            problem = "it exists at the destination with other flags or arguments; delete it there"
        if problem:
            plan.refusals.append(f"{title('queue', queue)}: {problem}")
    for binding in plan.definitions["bindings"] if plan.rabbitmq_version >= (4, 3) else ():
        exchange = plan.exchanges.get((binding["vhost"], binding["source"]), {})
        if exchange.get("type") == "topic" and binding["routing_key"].split(".").count("#") > 2:
            about = f"the binding {binding['routing_key']!r} of {title('exchange', exchange)}"
            plan.refusals.append(f"{about}: RabbitMQ 4.3 takes at most two # words")
    if plan.source_is_amqpg and plan.rabbitmq_version >= (4, 0):
        _note_large_messages(plan, source)


def _queue_problem(queue: Entry, version: tuple[int, ...]) -> str | None:
    arguments, kind = queue["arguments"], _type(queue)
    if kind == "stream":
        return "a stream's messages cannot be taken out of it"
    if version >= (4, 3):
        for name, is_refused in (
            ("a transient queue", not queue["durable"]),
            ("x-queue-version 1", arguments.get("x-queue-version") == 1),
            ("x-queue-master-locator", "x-queue-master-locator" in arguments),
            ("x-consumer-timeout here", "x-consumer-timeout" in arguments and kind == "classic"),
        ):
            if is_refused:
                return f"RabbitMQ 4.3 refuses {name}"
    return None


def _type(queue: Entry) -> str:
    kind = queue.get("type") or (queue["arguments"] or {}).get("x-queue-type")
    return kind if kind in ("quorum", "stream") else "classic"


def _essence(queue: Entry) -> object:
    arguments = {**(queue["arguments"] or {}), "x-queue-type": _type(queue)}
    return queue["durable"], queue["auto_delete"], arguments


def _note_large_messages(plan: Plan, source: API) -> None:
    for (vhost, name), queue in plan.queues.items():
        if queue["message_bytes_ready"] > _LARGEST_BODY and not queue["exclusive"]:
            target = path("queues", vhost, name, "messages")
            first = source.get(f"{target}?truncate=0&count={_MOST_LOOKED_AT}")
            if large := sum(message["payload_bytes"] > _LARGEST_BODY for message in first):
                plan.notes.append(
                    f"{title('queue', queue)} has {counted(large, 'message')} over 16 MiB, which"
                    " RabbitMQ 4 refuses unless its max_message_size is raised"
                )
