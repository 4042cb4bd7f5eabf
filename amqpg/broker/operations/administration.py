"""Changing definitions, and making the running broker follow them. Nobody is authorised here."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gevent.lock import Semaphore

from amqpg.broker.access.control import AccessControl
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.registry import KEY_FIELDS, VHOST_SETTINGS, Definition, Origin
from amqpg.broker.model.services import Services
from amqpg.broker.model.vhost import VirtualHost

log = logging.getLogger("amqpg.broker")

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
#: Of a user: they may do all in a vhost for which they have no permission; they are the guest that
#: stands in for users, and still have its password.
_MARKS = ("unrestricted", "default")


class Clients:
    """The open connections, as a change reaches them. This class has none; `Node` subclasses it."""

    def close_connections(
        self,
        reason: str,
        *,
        id: int | None = None,
        user: str | None = None,
        vhost: str | None = None,
    ) -> None:
        """Close those that match all that is given."""

    def check_timeouts(self, vhost: VirtualHost, pause: Pause) -> None:
        """A policy has changed a queue's consumer time-out."""


class Administration:
    """Hold `lock` from the first look at the definitions to the `follow` that ends a change."""

    def __init__(
        self,
        services: Services,
        access: AccessControl,
        vhosts: dict[str, VirtualHost],
        clients: Clients,
    ) -> None:
        self.services = services
        self.access = access
        self.registry = access.registry
        self.vhosts = vhosts
        self.clients = clients
        self.lock = Semaphore()

    # Looking

    def listed(self, section: str, pause: Pause, **key: str) -> Iterator[Definition]:
        """The definitions that have these key fields, as RabbitMQ would list them."""
        fields = KEY_FIELDS[section]
        if key.keys() >= set(fields):
            one = self.registry.get(section, *(key[field] for field in fields))
            found = [] if one is None else [one]
        else:
            found = self.registry.find(section, key.get(fields[0]))
        for definition in paced(found, pause):
            if key.items() <= definition.entry.items():
                entry = {k: v for k, v in definition.entry.items() if k not in _MARKS}
                yield replace(definition, entry=entry)
        if section == "permissions":
            for user in paced(self.registry.find("users", key.get("user")), pause):
                for permission in self._implied_permissions(user):
                    if key.items() <= permission.entry.items():
                        yield permission

    def _implied_permissions(self, user: Definition) -> list[Definition]:
        name = user.entry["name"]
        return [
            Definition("permissions", {"vhost": vhost, "user": name, **EVERYTHING}, Origin.IMPLIED)
            for vhost in (self.vhosts if user.entry.get("unrestricted") else ())
            if self.registry.get("permissions", vhost, name) is None
        ]

    # Changing

    def put(self, definition: Definition) -> None:
        """A change at run time. What a file or an option gives stays theirs."""
        old = self.registry.get(definition.section, *definition.key)
        if old is not None and definition.section == "users":
            definition = replace(definition, entry={**_marks(old, definition), **definition.entry})
        if old is not None and old.origin is Origin.GIVEN:
            definition = replace(definition, origin=Origin.GIVEN)
            if definition != old:
                _warn_of_owner(old)
        self.registry.put(definition)
        guest = self.registry.get("users", "guest")
        if definition.section == "users" and guest and guest.origin is Origin.IMPLIED:
            # Beside a stored user no guest is implied, so only deleting this one may remove it.
            self.registry.put(replace(guest, origin=Origin.STORED))

    def revoke(self, definition: Definition, pause: Pause) -> None:
        """A removal at run time, of something that `listed` gave."""
        if definition.origin is Origin.GIVEN:
            _warn_of_owner(definition)
        if definition.section == "permissions":
            self._restrict(definition.entry["user"])
        if definition.section == "users" and self.access.has_authenticator:
            self.registry.put(Definition("deleted_users", {"name": definition.entry["name"]}))
        self.remove(definition, pause)

    def _restrict(self, name: str) -> None:
        """Spell out an unrestricted user's permissions, so that one of them can be taken away."""
        user = self.registry.get("users", name)
        if user is not None and user.entry.get("unrestricted"):
            if user.origin is Origin.GIVEN:
                _warn_of_owner(user)
            origin = Origin.GIVEN if user.origin is Origin.GIVEN else Origin.STORED
            for permission in self._implied_permissions(user):
                self.registry.put(replace(permission, origin=origin))
            self.registry.put(Definition("users", {**user.entry, "unrestricted": False}, origin))

    def remove(self, definition: Definition, pause: Pause) -> None:
        """Remove it, and all that belongs to it."""
        section, name = definition.section, definition.key[0]
        if section == "vhosts" and name in self.vhosts:
            vhost = self.vhosts.pop(name)
            vhost.deleted = True
            reason = f"broker forced connection closure with reason 'vhost '{name}' is deleted'"
            self.clients.close_connections(reason, vhost=name)
            vhost.remove_everything(pause)
        for dependent in self._dependents(section, name):
            self.registry.remove(dependent)
        self.registry.remove(definition)
        if section == "users":
            self.clients.close_connections(f"user '{name}' is deleted", user=name)

    def _dependents(self, section: str, name: str) -> list[Definition]:
        registry, grants = self.registry, ("permissions", "topic_permissions")
        if section == "vhosts":
            sections = (*VHOST_SETTINGS, *grants)
            return [definition for each in sections for definition in registry.find(each, name)]
        if section == "users":
            granted = [d for each in grants for d in registry.find(each) if d.entry["user"] == name]
            return granted + registry.find("user_limits", name)
        return []

    def follow(self, pause: Pause) -> None:
        """Bring the model in line with the definitions."""
        self.follow_all_but_policies(pause)
        for vhost in paced(self.vhosts.values(), pause):
            if vhost.follow_policies(pause):
                self.clients.check_timeouts(vhost, pause)

    def follow_all_but_policies(self, pause: Pause) -> None:
        for name in paced(self.registry.names("vhosts"), pause):
            if name not in self.vhosts:
                self.vhosts[name] = VirtualHost(name, self.services, self.registry)
            self.vhosts[name].router.forget_routes()  # so that publishers check permissions again


def _marks(old: Definition, new: Definition) -> Mapping[str, Any]:
    same_password = old.entry["password_hash"] == new.entry["password_hash"]
    kept = _MARKS if same_password else ("unrestricted",)
    return {mark: True for mark in kept if old.entry.get(mark)}


def _warn_of_owner(definition: Definition) -> None:
    text = "%r comes from the definitions file or an option, so the next start or reload resets it"
    log.warning(text, definition)
