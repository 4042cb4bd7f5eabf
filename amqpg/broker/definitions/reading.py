"""From a file to users and specs.

What only describes (versions, tags, the cluster's name and id) is passed over. What would change
behaviour and cannot be honoured is refused by name, all of it in one error.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amqpg.broker.access.users import Permissions, User
from amqpg.broker.definitions.terms import HASHING, is_server_named, refuse
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.codec.tables import encode_short_string, encode_table
from amqpg.errors import BrokerError, EncodeError

log = logging.getLogger("amqpg.broker")

Source = str | os.PathLike[str] | Mapping[str, Any]

_LABELS = ("cluster_name", "cluster_tags", "internal_cluster_id", "imported_definition_hash_value")
_KINDS = {str: "text", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Definitions:
    vhosts: list[str] = field(default_factory=list)
    users: list[User] = field(default_factory=list)
    topology: Topology = field(default_factory=Topology)

    def users_with(self, others: Iterable[User] | None) -> list[User] | None:
        """These users and `others`. None if there are neither, which leaves guest."""
        if others is None:
            return self.users or None
        users = [*self.users, *others]
        for user in users[len(self.users) :]:
            if any(user.name == defined.name for defined in self.users):
                raise BrokerError(f"user {user.name!r} is in the definitions too; give it once")
        return users


def read(source: Source) -> Definitions:
    """Read a file, or what `json.load` made of one."""
    action = "load the definitions"
    document: Any = source
    if not isinstance(source, Mapping):
        action += f" in {os.fspath(source)}"
        try:
            document = json.loads(Path(source).read_bytes(), object_pairs_hook=_without_repeats)
        except OSError as error:
            refuse(action, [str(error.strerror)])
        except (ValueError, RecursionError) as error:
            refuse(action, [f"it is not valid JSON: {error}"])
    if not isinstance(document, Mapping):
        refuse(action, ["it is not a JSON object"])
    reader = _Reader(document)
    refuse(action, reader.problems)
    return Definitions(reader.vhosts, list(reader.users.values()), reader.topology)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} stands twice in one object")
    return table


def _get(entry: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """A field's value, which is required unless it has a default."""
    value = default if entry.get(key) is None else entry[key]
    if value is None:
        raise BrokerError(f"{key!r} is missing")
    if not isinstance(value, kind):
        raise BrokerError(f"{key!r} must be {_KINDS[kind]}")
    return value


def _name(entry: Mapping[str, Any], key: str, default: str | None = None) -> str:
    name: str = _get(entry, key, str, default)
    encode_short_string(name, repr(key))
    return name


def _arguments(entry: Mapping[str, Any]) -> dict[str, Any]:
    if entry.get("arguments") == []:  # how Erlang writes an empty table
        return {}
    arguments = dict(_get(entry, "arguments", dict, {}))
    encode_table(arguments)
    return arguments


class _Reader:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self.problems: list[str] = []
        self.vhosts: list[str] = []
        self.users: dict[str, User] = {}
        self.topology = Topology()
        self._permissions: dict[str, dict[str, Permissions]] = {}
        # The export of a single vhost does not repeat its name in each entry.
        self._only_vhost = None
        if "vhosts" not in document:
            self._only_vhost = document.get("original_vhost_name", "/")
            self._section("vhosts", [{**document, "name": self._only_vhost}], self._vhost)
        sections = {
            "vhosts": self._vhost,
            "users": self._user,
            "permissions": self._permission,
            "exchanges": self._exchange,
            "queues": self._queue,
            "bindings": self._binding,
            "global_parameters": self._global_parameter,
        }
        for name, entries in document.items():
            if name not in sections and name != "limits" and isinstance(entries, list):
                self._section(name, entries, self._unsupported)
        for name, take in sections.items():
            self._section(name, document.get(name) or [], take)
        if not any(name in document for name in sections):
            self.problems.append(f"it has none of {', '.join(sections)}")

    def _section(self, name: str, entries: Any, take: Callable[[Any], None]) -> None:
        if not isinstance(entries, list) or not all(isinstance(e, Mapping) for e in entries):
            self.problems.append(f"{name!r} must be a list of objects")
            return
        for number, entry in enumerate(entries):
            try:
                take(entry)
            except (BrokerError, EncodeError) as error:
                keys = ("component", "name", "user", "exchange", "source", "destination", "vhost")
                known = ", ".join(f"{key} {entry[key]!r}" for key in keys if key in entry)
                self.problems.append(f"{name}[{number}]{known and f' ({known})'}: {error}")

    def _unsupported(self, entry: Mapping[str, Any]) -> None:
        raise BrokerError("not supported, so remove it")

    def _global_parameter(self, entry: Mapping[str, Any]) -> None:
        if entry.get("name") not in _LABELS:
            self._unsupported(entry)

    def _vhost(self, entry: Mapping[str, Any]) -> None:
        self.vhosts.append(_name(entry, "name"))
        _check_no_limits(entry)
        for table in (entry, entry.get("metadata")):
            kind = table.get("default_queue_type") if isinstance(table, Mapping) else None
            if kind not in (None, "undefined", "classic", "rabbit_classic_queue"):
                raise BrokerError(f"default_queue_type {kind!r} is not supported; use x-queue-type")

    def _user(self, entry: Mapping[str, Any]) -> None:
        name = _get(entry, "name", str)
        if name in self.users:
            raise BrokerError("the user stands twice")
        tags = entry.get("tags")
        tags = re.findall(r"[^,\s]+", tags) if type(tags) is str else _get(entry, "tags", list, [])
        self._permissions[name] = {}
        self.users[name] = User(
            name,
            _get(entry, "password", str, ""),
            password_hash=_get(entry, "password_hash", str, ""),
            algorithm=_get(entry, "hashing_algorithm", str, "sha256").removeprefix(HASHING),
            permissions=self._permissions[name],
            tags=tuple(map(str, tags)),
        )
        _check_no_limits(entry)

    def _permission(self, entry: Mapping[str, Any]) -> None:
        user = _get(entry, "user", str)
        if user not in self._permissions:
            raise BrokerError("the user is not among the file's users")
        patterns = [_get(entry, action, str) for action in ("configure", "write", "read")]
        self._permissions[user][self._home(entry)] = Permissions(*patterns)

    def _exchange(self, entry: Mapping[str, Any]) -> None:
        spec = ExchangeSpec(
            self._home(entry),
            _name(entry, "name"),
            _name(entry, "type"),
            _get(entry, "durable", bool, True),
            _get(entry, "auto_delete", bool, False),
            _get(entry, "internal", bool, False),
            _arguments(entry),
        )
        _warn_of_strays("exchange", entry, ExchangeSpec.__dataclass_fields__)
        self.topology.exchanges.append(spec)

    def _queue(self, entry: Mapping[str, Any]) -> None:
        arguments = _arguments(entry)
        if (kind := _get(entry, "type", str, "classic")) != "classic":
            arguments.setdefault("x-queue-type", kind)
        spec = QueueSpec(
            self._home(entry),
            _name(entry, "name"),
            durable=_get(entry, "durable", bool, True),
            auto_delete=_get(entry, "auto_delete", bool, False),
            arguments=arguments,
        )
        if not spec.name:
            raise BrokerError("'name' is empty")
        known = ("vhost", "name", "type", "durable", "auto_delete", "arguments")
        _warn_of_strays("queue", entry, known)
        if not is_server_named(spec):  # it was some client's, and RabbitMQ passes over it too
            self.topology.queues.append(spec)

    def _binding(self, entry: Mapping[str, Any]) -> None:
        kind = _get(entry, "destination_type", str)
        if kind not in ("queue", "exchange"):
            raise BrokerError("'destination_type' must be queue or exchange")
        ends = _name(entry, "source"), _name(entry, "destination"), kind == "exchange"
        key = _name(entry, "routing_key", "")
        known = ("vhost", "source", "destination", "destination_type", "routing_key", "arguments")
        _warn_of_strays("binding", entry, known)
        self.topology.bindings.append(BindingSpec(self._home(entry), *ends, key, _arguments(entry)))

    def _home(self, entry: Mapping[str, Any]) -> str:
        return _name(entry, "vhost", self._only_vhost)


def _check_no_limits(entry: Mapping[str, Any]) -> None:
    if entry.get("limits"):
        raise BrokerError(f"its limits {json.dumps(entry['limits'])} are not supported")


def _warn_of_strays(kind: str, entry: Mapping[str, Any], known: Collection[str]) -> None:
    """RabbitMQ ignores these too, but they are mostly slips of the hand."""
    for key in entry:
        if key not in known:
            name = entry.get("name", entry.get("destination"))
            log.warning("definitions: ignoring the unknown field %r of %s %r", key, kind, name)
