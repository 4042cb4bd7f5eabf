"""Whole documents of definitions. Each is checked to its end before anything is changed.

What the broker's own file and options give is never stored. So it is gone once they no longer give
it. Exchanges, queues and bindings are only ever added, since they may hold messages.

Policies take effect last, so that the queues to which they send dead letters exist by then.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from amqpg.broker.access.control import AccessControl
from amqpg.broker.access.users import User
from amqpg.broker.definitions import Definitions, Sections, export
from amqpg.broker.definitions.checking import Rehearsal, refuse, title
from amqpg.broker.definitions.entries import define, define_user
from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import (
    KEY_FIELDS,
    POLICIES,
    VHOST_SETTINGS,
    Definition,
    Key,
    Origin,
    Registry,
)
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import ExchangeSpec, QueueSpec, Store, Topology
from amqpg.broker.model.timers import Timers
from amqpg.broker.model.vhost import PREDECLARED
from amqpg.broker.operations.administration import Administration, Clients

log = logging.getLogger("amqpg.broker")

_Table = dict[tuple[str, Key], Definition]


def start(admin: Administration, given: Definitions, stored: Topology) -> None:
    """Build the model. Policies and bindings are all in place before a message can expire."""
    admin.registry.restore(stored.definitions, admin.services.store.replace_definition)
    additions = _adopt(admin, given, stored, no_pause)
    for vhost in admin.vhosts.values():
        vhost.restore(stored)
    _declare(admin, additions, no_pause)
    for vhost in admin.vhosts.values():
        vhost.resume()


def reload(admin: Administration, given: Definitions, pause: Pause) -> None:
    with admin.lock:
        additions = _adopt(admin, given, _present(admin, pause), pause)
        try:
            _declare(admin, additions, pause)
        finally:
            admin.follow(pause)


def add(admin: Administration, wanted: Definitions, pause: Pause) -> None:
    """An import. Like RabbitMQ's, it leaves a queue or an exchange that exists as it is."""
    with admin.lock:
        table = _table(admin.registry.all(), pause) | wanted.entries
        rehearsal = _rehearse(wanted, _present(admin, pause), table, True, pause)
        problems = rehearsal.problems
        for definition in paced(wanted.entries.values(), pause):
            if lacking := _lacking_owner(definition, table):
                problems.append(f"{definition!r}: there is no such {lacking}")
        queues = defaultdict[str, list[QueueSpec]](list)
        for spec in rehearsal.additions.queues:
            queues[spec.vhost].append(spec)
        for name in queues.keys() & admin.vhosts.keys():
            admin.vhosts[name].check_room_for(queues[name])
        refuse("import the definitions", problems)
        policies = []
        for definition in paced(_in_order(wanted.entries.values()), pause):
            if definition.section in POLICIES:  # stored last too, in case of a crash
                policies.append(definition)
            else:
                admin.put(definition)
        admin.follow_all_but_policies(pause)
        try:
            _declare(admin, rehearsal.additions, pause)
        finally:
            for definition in paced(policies, pause):
                admin.put(definition)
            admin.follow(pause)


def export_all(admin: Administration, with_default_guest: bool, pause: Pause) -> Sections:
    left_out = not with_default_guest and admin.registry.entry("users", "guest").get("default")
    with admin.lock:
        definitions = [
            definition
            for section in KEY_FIELDS
            for definition in admin.listed(section, pause)
            if not (left_out and _user_of(definition) == "guest")
        ]
        return export(list(admin.vhosts.values()), definitions, pause)


def export_stopped(given: Definitions, stored: Topology) -> dict[str, Any]:
    """What a broker would export once it had started, from a model that keeps nothing."""
    services = Services(Store(), Timers(lambda: 0, lambda _: None), Emitter(lambda _: None))
    registry = Registry()
    admin = Administration(services, AccessControl(registry), {}, Clients())
    start(admin, given, stored)
    return {name: list(entries) for name, entries in export_all(admin, False, no_pause).items()}


# The broker's own definitions


def _adopt(admin: Administration, given: Definitions, existing: Topology, pause: Pause) -> Topology:
    """Put `given` in the place of what was given before. Return what is left to declare."""
    registry = admin.registry
    table = _plan(admin, given, existing, pause)
    rehearsal = _rehearse(given, existing, table, False, pause)
    refuse("declare the definitions", rehearsal.problems)
    for definition in paced(_in_order(table.values()), pause):
        if definition != registry.get(definition.section, *definition.key):
            registry.put(definition)
    for definition in paced(reversed(registry.all()), pause):
        if (definition.section, definition.key) not in table:
            admin.remove(definition, pause)
    admin.follow_all_but_policies(pause)
    return rehearsal.additions


def _plan(admin: Administration, given: Definitions, existing: Topology, pause: Pause) -> _Table:
    """All the definitions that there are to be."""
    stored = _table((d for d in admin.registry.all() if d.origin is Origin.STORED), pause)
    has_guest = not given.names_users and not admin.access.has_authenticator
    guest = stored.get(("users", ("guest",)))
    if guest and guest.entry.get("default") and not has_guest:
        del stored["users", ("guest",)]
    table = given.entries | stored
    table |= {key: d for key, d in given.entries.items() if d.origin is Origin.GIVEN}

    # A vhost that is no longer given stays for as long as it holds something.
    specs: Iterable[Any] = chain(
        existing.exchanges, existing.queues, existing.bindings, existing.remainders
    )
    occupied = [spec.vhost for spec in paced(specs, pause)]
    occupied += [d.entry["vhost"] for d in stored.values() if d.section in VHOST_SETTINGS]
    for name in dict.fromkeys(occupied):
        table.setdefault(("vhosts", (name,)), define("vhosts", {"name": name}, Origin.IMPLIED))

    if has_guest and not any(section == "users" for section, _ in table):
        table["users", ("guest",)] = _default_guest(admin.registry)
    for key, definition in paced(table.items(), pause):
        lacking = _lacking_owner(definition, table)
        if (
            lacking == "user"
            and definition.origin is Origin.GIVEN
            and admin.access.has_authenticator
        ):
            # Without an entry of their own, they would be allowed everything.
            user = define("users", {"name": definition.entry["user"]}, Origin.GIVEN)
            table["users", user.key] = user
            lacking = _lacking_owner(definition, table)
        if lacking:
            log.warning("definitions: dropping %r, since there is no such %s", definition, lacking)
            del table[key]
    return table


def _default_guest(registry: Registry) -> Definition:
    present = registry.get("users", "guest")
    if present is not None and present.origin is Origin.IMPLIED:
        return present
    (guest,) = define_user(User("guest", "guest", tags=("administrator",)), Origin.IMPLIED)
    return Definition("users", {**guest.entry, "default": True}, Origin.IMPLIED)


# What both kinds of document share


def _table(definitions: Iterable[Definition], pause: Pause) -> _Table:
    return {(each.section, each.key): each for each in paced(definitions, pause)}


def _in_order(definitions: Iterable[Definition]) -> list[Definition]:
    sections = list(KEY_FIELDS)
    return sorted(definitions, key=lambda definition: sections.index(definition.section))


def _user_of(definition: Definition) -> str | None:
    return definition.entry.get("name" if definition.section == "users" else "user")


def _lacking_owner(definition: Definition, table: _Table) -> str | None:
    for owner in ("user", "vhost"):
        if owner in definition.entry and (f"{owner}s", (definition.entry[owner],)) not in table:
            return owner
    return None


def _present(admin: Administration, pause: Pause) -> Topology:
    """The model's exchanges and queues, and a binding from each predeclared exchange with any."""
    found = Topology()
    for vhost in paced(admin.vhosts.values(), pause):
        for exchange in paced(vhost.exchanges.values(), pause):
            if exchange.spec.name in PREDECLARED:
                found.bindings.extend(each.spec for each in islice(exchange.bindings.values(), 1))
            else:
                found.exchanges.append(exchange.spec)
        found.queues.extend(queue.spec for queue in paced(vhost.queues.values(), pause))
    return found


def _rehearse(
    wanted: Definitions, existing: Topology, table: _Table, keeps_existing: bool, pause: Pause
) -> Rehearsal:
    vhosts = (definition.entry for (section, _), definition in table.items() if section == "vhosts")
    types = {entry["name"]: entry["default_queue_type"] for entry in vhosts}
    return Rehearsal(wanted.topology, existing, types, keeps_existing, pause)


def _declare(admin: Administration, additions: Topology, pause: Pause) -> None:
    problems = []
    specs: Iterable[Any] = chain(additions.exchanges, additions.queues, additions.bindings)
    for spec in paced(specs, pause):
        vhost = admin.vhosts[spec.vhost]
        try:
            if isinstance(spec, ExchangeSpec):
                vhost.declare_exchange(spec)
            elif isinstance(spec, QueueSpec):
                vhost.declare_queue(spec, None)
            else:
                vhost.bind(spec, None)
        except Refusal as refusal:
            problems.append(f"{title(spec)}: {refusal.detail}")
    refuse("declare what clients changed meanwhile; all else is in force", problems)
