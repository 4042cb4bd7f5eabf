"""From an entry, of a file or of a request, to the checked and normal form that is kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from amqpg.broker.access.users import HASHING, Permissions, User
from amqpg.broker.definitions import fields
from amqpg.broker.definitions.fields import Entry
from amqpg.broker.model.patterns import compile_pattern
from amqpg.broker.model.policies import TARGETS
from amqpg.broker.model.registry import KEY_FIELDS, Definition, Origin
from amqpg.errors import BrokerError

LIMITS = {
    "vhost_limits": ("max-connections", "max-queues"),
    "user_limits": ("max-connections", "max-channels"),
}

#: By the length of a salted hash in base64. Exports from before RabbitMQ 3.6 name no algorithm.
_ALGORITHMS = {28: "md5", 92: "sha512"}

#: Each key's least value and what RabbitMQ calls it.
_POLICY_NUMBERS = {
    "message-ttl": (0, "message TTL"),
    "expires": (1, "queue expiry"),
    "max-length": (0, "maximum length"),
    "max-length-bytes": (0, "maximum length in bytes"),
    "consumer-timeout": (0, "consumer timeout"),
    "delivery-limit": (-(2**63), "delivery limit"),
}
_POLICY_NAMES = {
    "alternate-exchange": "alternate exchange name",
    "dead-letter-exchange": "dead letter exchange name",
    "dead-letter-routing-key": "dead letter routing key",
}
_POLICY_CHOICES = {
    "overflow": ("drop-head", "reject-publish", "reject-publish-dlx"),
    "dead-letter-strategy": ("at-most-once", "at-least-once"),
    "queue-mode": ("default", "lazy"),
    "ha-mode": ("all", "exactly", "nodes"),
}
#: These tune replication, streams and RabbitMQ's own storage. They are kept, and do nothing.
_INERT_KEYS = """
    consumer-disconnected-timeout federation-upstream federation-upstream-pattern
    federation-upstream-set ha-params ha-promote-on-failure ha-promote-on-shutdown
    ha-sync-batch-size ha-sync-mode initial-cluster-size max-age max-in-memory-bytes
    max-in-memory-length queue-leader-locator queue-master-locator queue-version
    stream-filter-size-bytes stream-max-segment-size-bytes target-group-size
""".split()  # noqa: SIM905
_USERS_KEYS = {*_POLICY_NUMBERS, *_POLICY_NAMES, *_POLICY_CHOICES, *_INERT_KEYS}
_POLICY_KEYS = {
    "policies": _USERS_KEYS,
    "operator_policies": _USERS_KEYS - {*_POLICY_NAMES, "consumer-timeout", "dead-letter-strategy"},
}


def define(section: str, entry: Entry, origin: Origin = Origin.STORED) -> Definition:
    """A bad entry raises BrokerError."""
    key = {field: fields.name(entry, field) for field in KEY_FIELDS[section]}
    if key.get("name") == "":
        raise BrokerError("'name' is empty")
    return Definition(section, key | _READERS[section](section, entry), origin)


def define_user(user: User, origin: Origin) -> list[Definition]:
    """The user and their permissions. One that is `unrestricted` needs none to enter a vhost."""
    entry = {"name": user.name, **_credentials(user)}
    if user.permissions is None:
        return [Definition("users", entry | {"unrestricted": True}, origin)]
    return [Definition("users", entry, origin)] + [
        Definition("permissions", {"vhost": vhost, "user": user.name, **asdict(patterns)}, origin)
        for vhost, patterns in user.permissions.items()
    ]


def unknown_keys(definition: Definition) -> list[str]:
    """The keys of a policy that RabbitMQ would not know either."""
    known = _POLICY_KEYS.get(definition.section)
    return [key for key in definition.entry["definition"] if key not in known] if known else []


def _vhost(section: str, entry: Entry) -> dict[str, Any]:
    given = fields.table(entry, "metadata")
    given |= {key: value for key, value in entry.items() if value not in (None, "undefined")}
    kind = fields.typed(given, "default_queue_type", str, "") or "undefined"
    kind = kind.removeprefix("rabbit_").removesuffix("_queue")
    if kind not in ("undefined", "classic", "quorum"):
        raise BrokerError(f"default_queue_type {kind!r} is not supported; use classic or quorum")
    description = fields.typed(given, "description", str, "")
    return {"description": description, "tags": fields.tags(given), "default_queue_type": kind}


def _user(section: str, entry: Entry) -> dict[str, Any]:
    password = fields.typed(entry, "password", str, "")
    salted = fields.typed(entry, "password_hash", str, "").strip()
    algorithm = fields.typed(entry, "hashing_algorithm", str, "").removeprefix(HASHING).lower()
    if algorithm in ("", "undefined"):
        algorithm = "sha256" if password else _ALGORITHMS.get(len(salted), "sha256")
    tags = tuple(fields.tags(entry))
    return _credentials(
        User(entry["name"], password, password_hash=salted, algorithm=algorithm, tags=tags)
    )


def _credentials(user: User) -> dict[str, Any]:
    return {
        "password_hash": user.password_hash,
        "hashing_algorithm": HASHING + user.algorithm,
        "tags": list(user.tags),
    }


def _permission(section: str, entry: Entry) -> dict[str, Any]:
    actions = ("configure", "write", "read") if section == "permissions" else ("write", "read")
    patterns = {action: fields.typed(entry, action, str) for action in actions}
    Permissions(**patterns)  # which checks them
    return patterns


def _policy(section: str, entry: Entry) -> dict[str, Any]:
    pattern = fields.typed(entry, "pattern", str)
    try:
        compile_pattern(pattern)
    except ValueError as error:
        raise BrokerError(f"the pattern {pattern!r} is invalid: {error}") from None
    target = fields.typed(entry, "apply-to", str, "all")
    if target not in TARGETS:
        raise BrokerError(
            f"apply-to {target!r} unrecognised; should be one of {', '.join(TARGETS)}"
        )
    keys = fields.plain_copy(fields.table(entry, "definition"), "definition")
    if not keys:
        raise BrokerError("no policy provided: 'definition' is missing or empty")
    for key, value in keys.items():
        _check_policy_key(key, value)
    priority = fields.typed(entry, "priority", int, 0)
    return {"pattern": pattern, "apply-to": target, "definition": keys, "priority": priority}


def _check_policy_key(key: str, value: Any) -> None:
    if key in _POLICY_NUMBERS:
        least, meaning = _POLICY_NUMBERS[key]
        if type(value) is not int or value < least:
            raise BrokerError(f"{value!r} is not a valid {meaning}")
    elif key in _POLICY_NAMES:
        if not isinstance(value, str):
            raise BrokerError(f"{value!r} is not a valid {_POLICY_NAMES[key]}")
        fields.name({key: value}, key)
    elif key in _POLICY_CHOICES and value not in _POLICY_CHOICES[key]:
        choices = " or ".join(_POLICY_CHOICES[key])
        raise BrokerError(f"{value!r} is not a valid {key} value; use {choices}")


def _limit(section: str, entry: Entry) -> dict[str, Any]:
    if entry["name"] not in LIMITS[section]:
        raise BrokerError(f"unknown limit {entry['name']!r}; use {' or '.join(LIMITS[section])}")
    return {"value": fields.typed(entry, "value", int)}


def _global_parameter(section: str, entry: Entry) -> dict[str, Any]:
    if "value" not in entry:
        raise BrokerError("'value' is missing")
    return {"value": fields.plain_copy(entry["value"], "value")}


_READERS: dict[str, Callable[[str, Entry], dict[str, Any]]] = {
    "vhosts": _vhost,
    "users": _user,
    "global_parameters": _global_parameter,
    "policies": _policy,
    "operator_policies": _policy,
    "vhost_limits": _limit,
    "user_limits": _limit,
    "topic_permissions": _permission,
    "permissions": _permission,
}
