"""Turning a plan's queues into quorum queues, in such a way that applications still start.

A declaration that names no type gets its vhost's default, and is refused if the queue has another.
So the default becomes quorum, and with it every queue that such a declaration could mean. No other
argument is added, since declarations would then differ in that.
"""

from __future__ import annotations

import re

from amqpg.cli.migration.plan import Entry, Plan, title

_CLASSIC_ONLY = ("x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator")
_OF_A_SUBSCRIBER = re.compile(r"\.(dead|released|retry\.[0-9]+)$")
#: RabbitMQ 4 drops a quorum queue's message after 20 returns, which a classic queue never does.
#: Of an operator policy and any other limit the lower counts, so this replaces only that default.
_NO_DELIVERY_LIMIT = {
    "component": "operator_policy",
    "name": "amqpg-no-delivery-limit",
    "value": {
        "pattern": ".*",
        "apply-to": "queues",
        "priority": -1,
        "definition": {"delivery-limit": 2**31 - 1},
    },
}


def convert_to_quorum(plan: Plan) -> None:
    if () < plan.rabbitmq_version < (3, 11):
        plan.refusals.append("--quorum needs a vhost's default queue type, new in RabbitMQ 3.11")
    for vhost in plan.definitions["vhosts"]:
        vhost.pop("default_queue_type", None)
        vhost["metadata"] = (vhost.get("metadata") or {}) | {"default_queue_type": "quorum"}
        plan.quorum_vhosts.append(vhost)
        if plan.rabbitmq_version >= (4, 0):
            plan.definitions["parameters"].append({"vhost": vhost["name"], **_NO_DELIVERY_LIMIT})
    for queue in plan.definitions["queues"]:
        arguments = queue["arguments"]
        if arguments.get("x-queue-type") in ("quorum", "stream"):
            continue
        queue.pop("type", None)
        if reason := _reason_to_stay(plan, queue):
            arguments["x-queue-type"] = "classic"
            plan.notes.append(f"{title('queue', queue)} stays classic: {reason}")
        elif obstacle := _obstacle(arguments):
            plan.refusals.append(
                f"{title('queue', queue)} cannot be a quorum queue, since it has {obstacle};"
                " declare it with x-queue-type classic, or leave out --quorum"
            )
        else:
            arguments["x-queue-type"] = "quorum"


def _reason_to_stay(plan: Plan, queue: Entry) -> str | None:
    if queue["auto_delete"] or not queue["durable"]:
        return "it is transient or auto-delete"
    # RabbitMQ may write the type into a queue's arguments itself, so there it shows no intent.
    names_its_type = queue["arguments"].get("x-queue-type") == "classic"
    if names_its_type and (plan.source_is_amqpg or _obstacle(queue["arguments"])):
        # An outbox subscriber names the type too, but uses its queues as it finds them.
        stems = queue["name"], _OF_A_SUBSCRIBER.sub("", queue["name"])
        if not any((queue["vhost"], f"{stem}.released") in plan.queues for stem in stems):
            return "its declaration names that type"
    return None


def _obstacle(arguments: Entry) -> str | None:
    if arguments.get("x-overflow") == "reject-publish-dlx":
        return "x-overflow reject-publish-dlx"
    return next((name for name in _CLASSIC_ONLY if name in arguments), None)
