"""From a document to definitions and specs.

What is inert is passed over, and an unusable user or permission shuts out only that user. What
would change where messages go and cannot be honoured is refused by name, all of it in one error.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from amqpg.broker.access.users import User
from amqpg.broker.definitions import fields
from amqpg.broker.definitions.checking import is_server_named, refuse
from amqpg.broker.definitions.entries import LIMITS, define, define_user, unknown_keys
from amqpg.broker.definitions.fields import Entry
from amqpg.broker.definitions.parsing import COMMENT, parse
from amqpg.broker.model.pausing import Pause, no_pause
from amqpg.broker.model.registry import Definition, Key, Origin
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.codec.tables import encode_table
from amqpg.errors import BrokerError, EncodeError

log = logging.getLogger("amqpg.broker")

Source = str | os.PathLike[str] | Mapping[str, Any]

#: Parameters that move messages to or from other brokers.
_MOVERS = ("shovel", "federation-upstream")
#: Global parameters that only the cluster which wrote them can use.
_INTERNAL = ("internal_cluster_id", "imported_definition_hash_value")
_MOST_PROBLEMS = 1000
_OF_A_VHOST = ("policies", "operator_policies", "parameters", "exchanges", "queues", "bindings")


@dataclass(frozen=True)
class Definitions:
    #: By section and key.
    entries: dict[tuple[str, Key], Definition] = field(default_factory=dict)
    topology: Topology = field(default_factory=Topology)
    #: Whether users are given, even if none, so that there is no default guest.
    names_users: bool = False

    def with_options(self, vhosts: Iterable[str], users: Iterable[User] | None) -> Definitions:
        """These, and what a broker's options give."""
        bare = (define("vhosts", {"name": name}, Origin.IMPLIED) for name in vhosts)
        entries = {("vhosts", definition.key): definition for definition in bare} | self.entries
        for user in users or ():
            if ("users", (user.name,)) in self.entries:
                raise BrokerError(f"user {user.name!r} is in the definitions too; give it once")
            entries |= {(d.section, d.key): d for d in define_user(user, Origin.GIVEN)}
        return Definitions(entries, self.topology, self.names_users or users is not None)


def read(source: Source, pause: Pause = no_pause) -> Definitions:
    """Read a broker's own file, or what `json.load` made of one."""
    if isinstance(source, Mapping):
        return _Reader(Origin.GIVEN, pause).read(source, None, "load the definitions")
    action = f"load the definitions in {os.fspath(source)}"
    try:
        document = parse(Path(source).read_bytes(), pause)
    except (OSError, BrokerError) as error:
        why = error.strerror if isinstance(error, OSError) else str(error)
        raise BrokerError(f"cannot {action}: {why}") from None
    return _Reader(Origin.GIVEN, pause).read(document, None, action)


def read_import(document: Any, vhost: str | None, pause: Pause) -> Definitions:
    """Read what is to be stored. With `vhost`, only what lies inside one, and into that one."""
    return _Reader(Origin.STORED, pause).read(document, vhost, "import the definitions")


class _Reader:
    def __init__(self, origin: Origin, pause: Pause) -> None:
        self._origin = origin
        self._pause = pause
        self._problems: list[str] = []
        self._entries: dict[tuple[str, Key], Definition] = {}
        self._topology = Topology()
        #: Fields for the entries that lack them, and fields that replace the entries' own.
        self._defaults: Entry = {}
        self._overrides: Entry = {}

    def read(self, document: Any, vhost: str | None, action: str) -> Definitions:
        if not isinstance(document, Mapping):
            refuse(action, ["it is not a JSON object"])
        sections: dict[str, Callable[[Entry], object]] = {
            "vhosts": self._vhost,
            "users": self._user,
            "permissions": partial(self._permission, "permissions"),
            "topic_permissions": partial(self._permission, "topic_permissions"),
            "policies": partial(self._policy, "policies"),
            "operator_policies": partial(self._policy, "operator_policies"),
            "parameters": self._parameter,
            "global_parameters": self._global_parameter,
            "exchanges": self._exchange,
            "queues": self._queue,
            "bindings": self._binding,
        }
        if self._origin is Origin.GIVEN and not any(name in document for name in sections):
            self._problems.append(f"it has none of {', '.join(sections)}")
        for name, entries in document.items():
            known = name in sections or name == "limits" or COMMENT.search(name)
            if entries and isinstance(entries, list) and not known:
                log.warning("definitions: ignoring the unknown section %r", name)
        if vhost is not None:
            self._overrides = {"vhost": vhost}
            sections = {name: sections[name] for name in _OF_A_VHOST}
        elif "vhosts" not in document:  # the export of one vhost, which its entries do not name
            self._defaults = {"vhost": document.get("original_vhost_name", "/")}
            if "original_vhost_name" in document or "metadata" in document:
                self._section(
                    "vhosts", [{**document, "name": self._defaults["vhost"]}], self._vhost
                )
            elif self._origin is Origin.GIVEN:
                self._keep(define("vhosts", {"name": "/"}, Origin.IMPLIED))
        for name, take in sections.items():
            self._section(name, document.get(name) or [], take)
        refuse(action, self._problems)
        names_users = any(section == "users" for section, _ in self._entries)
        return Definitions(self._entries, self._topology, names_users)

    def _section(self, name: str, entries: Any, take: Callable[[Entry], object]) -> None:
        if not isinstance(entries, list):
            self._problems.append(f"{name!r} must be a list of objects")
            return
        for number, entry in enumerate(entries):
            self._pause()
            if len(self._problems) >= _MOST_PROBLEMS:
                self._problems.insert(0, f"reading stopped after {_MOST_PROBLEMS} problems")
                return
            if not isinstance(entry, Mapping):
                self._problems.append(f"{name!r} must be a list of objects, unlike item {number}")
                continue
            if all(map(COMMENT.search, entry)):
                continue
            try:
                take({**self._defaults, **entry, **self._overrides})
            except (BrokerError, EncodeError) as error:
                keys = ("component", "name", "user", "exchange", "source", "destination", "vhost")
                known = ", ".join(f"{key} {entry[key]!r:.300}" for key in keys if key in entry)
                self._problems.append(f"{name}[{number}]{known and f' ({known})'}: {error}")

    def _keep(self, definition: Definition) -> Definition:
        """As in RabbitMQ, the later of two entries holds."""
        place = definition.section, definition.key
        if place in self._entries and "value" not in definition.entry:
            log.warning("definitions: %r stands twice, and the later entry holds", definition)
        self._entries[place] = definition
        return definition

    def _take(self, section: str, entry: Entry) -> Definition:
        return self._keep(define(section, entry, self._origin))

    # Definitions

    def _vhost(self, entry: Entry) -> None:
        self._take("vhosts", entry)
        self._limits("vhost_limits", {"vhost": entry["name"]}, fields.table(entry, "limits"))

    def _limits(self, section: str, owner: Entry, limits: Entry) -> None:
        for name, value in limits.items():
            if name in LIMITS[section]:
                self._take(section, {**owner, "name": name, "value": value})
            elif not COMMENT.search(name):
                log.warning(
                    "definitions: ignoring the unknown limit %r of %r", name, *owner.values()
                )

    def _user(self, entry: Entry) -> None:
        try:
            self._take("users", entry)
            self._limits("user_limits", {"user": entry["name"]}, fields.table(entry, "limits"))
        except BrokerError as error:
            # The name stays taken, so that neither guest nor an authenticator fills the gap.
            locked = define("users", {"name": entry.get("name")}, self._origin)
            self._entries["users", locked.key] = locked
            log.warning("definitions: no password logs in as %r: %s", entry["name"], error)

    def _permission(self, section: str, entry: Entry) -> None:
        try:
            self._take(section, entry)
        except BrokerError as error:
            if self._origin is Origin.STORED:
                raise
            denial = self._take(section, {**entry, "configure": "", "write": "", "read": ""})
            log.warning("definitions: %r allows nothing: %s", denial, error)

    def _policy(self, section: str, entry: Entry) -> None:
        keys = fields.table(entry, "definition")
        keys = {key: value for key, value in keys.items() if not COMMENT.search(key)}
        if "shards-per-node" in keys:
            raise BrokerError("sharding is not supported, so remove it")
        policy = self._take(section, {**entry, "definition": keys})
        if unknown := unknown_keys(policy):
            if self._origin is Origin.STORED:
                raise BrokerError(f"{unknown} are not recognised policy settings")
            log.warning("definitions: %s mean nothing in %r", unknown, policy)

    def _parameter(self, entry: Entry) -> None:
        component = entry.get("component")
        if component in _MOVERS:
            raise BrokerError("it would move messages between brokers, which is not supported")
        if component == "vhost-limits":
            self._limits(
                "vhost_limits", {"vhost": entry.get("vhost")}, fields.table(entry, "value")
            )
        elif component in ("policy", "operator_policy"):
            section = "policies" if component == "policy" else "operator_policies"
            self._policy(section, {**fields.table(entry, "value"), **entry})
        else:
            text = "definitions: ignoring the parameter %r of component %r"
            log.warning(text, entry.get("name"), component)

    def _global_parameter(self, entry: Entry) -> None:
        if entry.get("name") not in _INTERNAL:
            self._take("global_parameters", {"value": None, **entry})

    # Topology

    def _exchange(self, entry: Entry) -> None:
        name = fields.name(entry, "name")
        if not name or name.startswith("amq."):  # built in, here or in a plugin of RabbitMQ
            return
        spec = ExchangeSpec(
            fields.name(entry, "vhost"),
            name,
            fields.name(entry, "type"),
            fields.flag(entry, "durable", True),
            fields.flag(entry, "auto_delete", False),
            fields.flag(entry, "internal", False),
            _arguments(entry),
        )
        _warn_of_strays("exchange", entry, ExchangeSpec.__dataclass_fields__)
        self._topology.exchanges.append(spec)

    def _queue(self, entry: Entry) -> None:
        vhost, arguments = fields.name(entry, "vhost"), _arguments(entry)
        home = self._entries.get(("vhosts", (vhost,)))
        usual = "quorum" if home and home.entry["default_queue_type"] == "quorum" else "classic"
        kind = fields.typed(entry, "type", str, usual)
        if kind != usual:
            arguments.setdefault(
                "x-queue-type", kind.removeprefix("rabbit_").removesuffix("_queue")
            )
        spec = QueueSpec(
            vhost,
            fields.name(entry, "name"),
            durable=fields.flag(entry, "durable", True),
            auto_delete=fields.flag(entry, "auto_delete", False),
            arguments=arguments,
        )
        if not spec.name:
            raise BrokerError("'name' is empty")
        known = ("vhost", "name", "type", "durable", "auto_delete", "arguments")
        _warn_of_strays("queue", entry, known)
        if not is_server_named(spec):  # it was some client's, and RabbitMQ passes over it too
            self._topology.queues.append(spec)

    def _binding(self, entry: Entry) -> None:
        kind = fields.typed(entry, "destination_type", str)
        if kind not in ("queue", "exchange"):
            raise BrokerError("'destination_type' must be queue or exchange")
        vhost, key = fields.name(entry, "vhost"), fields.name(entry, "routing_key", "")
        ends = fields.name(entry, "source"), fields.name(entry, "destination"), kind == "exchange"
        known = ("vhost", "source", "destination", "destination_type", "routing_key", "arguments")
        _warn_of_strays("binding", entry, (*known, "properties_key"))
        if ends[0] or ends != ("", key, False):  # or it is the one that every queue has
            self._topology.bindings.append(BindingSpec(vhost, *ends, key, _arguments(entry)))


def _arguments(entry: Entry) -> dict[str, Any]:
    arguments = fields.table(entry, "arguments")
    encode_table(arguments)
    return arguments


def _warn_of_strays(kind: str, entry: Entry, known: Collection[str]) -> None:
    """RabbitMQ ignores these too, but they are mostly slips of the hand."""
    for key in entry:
        if key not in known and not COMMENT.search(key):
            name = entry.get("name", entry.get("destination"))
            log.warning("definitions: ignoring the unknown field %r of %s %r", key, kind, name)
