"""A user who acts from outside AMQP. RabbitMQ's tags and their permissions say what they may do."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gevent.event import AsyncResult, Event

from amqpg.broker.access.control import Access, Action, Resource
from amqpg.broker.access.permits import Permits
from amqpg.broker.definitions import Sections, export
from amqpg.broker.definitions.entries import define, unknown_keys
from amqpg.broker.definitions.reading import read_import
from amqpg.broker.model.pausing import Pause
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import VHOST_SETTINGS, Definition
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.storage import Store
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.operations import loading
from amqpg.broker.operations.administration import EVERYTHING, Administration
from amqpg.codec.replies import Reply
from amqpg.errors import BrokerError

log = logging.getLogger("amqpg.broker")

#: For each tag, those that include it.
_INCLUDED_IN = {
    "management": ("management", "policymaker", "monitoring", "administrator"),
    "policymaker": ("policymaker", "administrator"),
    "monitoring": ("monitoring", "administrator"),
    "administrator": ("administrator",),
}
#: The tags that it takes to see and to change a section. The others are for administrators.
_TO_SEE = {
    "vhosts": "management",
    "policies": "management",
    "operator_policies": "management",
    "vhost_limits": "management",
    "global_parameters": "policymaker",
}
_TO_CHANGE = {"policies": "policymaker", "global_parameters": "policymaker"}


class Operator:
    """Use it on the broker's hub. Any method may yield, and a change is synced when it returns.

    Definitions go in and come out as the entries of a definitions file.
    """

    def __init__(self, admin: Administration, user: str, give_way: Pause) -> None:
        self.user = user
        self.give_way = give_way
        self._admin = admin
        self._entered: dict[str, bool] = {}

    # Who they are

    @property
    def tags(self) -> list[str]:
        return list(self._admin.registry.entry("users", self.user).get("tags", ()))

    def has_tag(self, tag: str) -> bool:
        return any(own in _INCLUDED_IN[tag] for own in self.tags)

    def require(self, tag: str) -> None:
        if not self.has_tag(tag):
            text = f"Not {'monitor' if tag == 'monitoring' else tag} user"
            raise Refusal(Reply.ACCESS_REFUSED, text)

    def may_enter(self, vhost: str) -> bool:
        if vhost not in self._entered:
            access = Access(self.user, vhost, "connect", "vhost", vhost)
            self._entered[vhost] = self._admin.access.allows(access)
        return self._entered[vhost]

    def enter(self, vhost: str) -> Visit:
        """An actor for `operations.topology`."""
        self.require("management")
        self._check_entry(vhost)
        return Visit(self._admin, self.user, self._vhost(vhost), self.give_way)

    def _check_entry(self, vhost: str) -> None:
        self._vhost(vhost)
        if not self.may_enter(vhost):
            text = f"access to vhost '{vhost}' refused for user '{self.user}'"
            raise Refusal(Reply.ACCESS_REFUSED, text)

    def _vhost(self, name: str) -> VirtualHost:
        if name not in self._admin.vhosts:
            raise Refusal(Reply.NOT_FOUND, "vhost_not_found")
        return self._admin.vhosts[name]

    def _authorise(self, tags: Mapping[str, str], section: str, key: Mapping[str, Any]) -> None:
        self.require(tags.get(section, "administrator"))
        if isinstance(key.get("vhost"), str) and not self.has_tag("administrator"):
            self._check_entry(key["vhost"])

    # Definitions

    def entries(self, section: str, **key: str) -> list[dict[str, Any]]:
        """Those with these key fields that the user may see."""
        self._authorise(_TO_SEE, section, key)
        field = "name" if section == "vhosts" else "vhost"
        sees_all = self.has_tag("monitoring" if section == "vhosts" else "administrator")
        return [
            dict(each.entry)
            for each in self._admin.listed(section, self.give_way, **key)
            if sees_all or field not in each.entry or self.may_enter(each.entry[field])
        ]

    def entry(self, section: str, **key: str) -> dict[str, Any]:
        for entry in self.entries(section, **key):
            return entry
        raise Refusal(Reply.NOT_FOUND, "Not Found")

    def put(self, section: str, entry: Mapping[str, Any]) -> bool:
        """Return whether it is new."""
        self._authorise(_TO_CHANGE, section, entry)
        admin = self._admin
        with self._changing(), admin.lock:
            definition = define(section, entry)
            if section == "vhosts" and "metadata" not in entry:  # what is left out stays
                definition = define(
                    section, {**admin.registry.entry(section, entry["name"]), **entry}
                )
            self._check(definition, entry)
            key = {
                k: entry[k] for k in ("vhost", "user", "name", "exchange") if k in definition.entry
            }
            is_new = not any(admin.listed(section, self.give_way, **key))
            admin.put(definition)
            log.info("user %r has put %r", self.user, definition)
            if section == "vhosts" and is_new and not self._is_unrestricted():
                grant = {"vhost": entry["name"], "user": self.user, **EVERYTHING}
                admin.put(Definition("permissions", grant))
            admin.follow(self.give_way)
        return is_new

    def _is_unrestricted(self) -> bool:
        return bool(self._admin.registry.entry("users", self.user).get("unrestricted", False))

    def _check(self, definition: Definition, given: Mapping[str, Any]) -> None:
        section, entry, registry = definition.section, definition.entry, self._admin.registry
        if any(k in entry and not registry.get(f"{k}s", entry[k]) for k in ("vhost", "user")):
            if section.endswith("permissions"):
                raise BrokerError("vhost_or_user_not_found")
            raise Refusal(Reply.NOT_FOUND, f"{'vhost' if 'vhost' in entry else 'user'}_not_found")
        if section == "users" and "password" in given and "password_hash" in given:
            raise BrokerError("both_password_and_password_hash_are_provided")
        if unknown := unknown_keys(definition):
            raise BrokerError(f"{unknown} are not recognised policy settings")

    def delete(self, section: str, **key: str) -> None:
        """Delete all that have these key fields."""
        self._authorise(_TO_CHANGE, section, key)
        with self._changing(), self._admin.lock:
            found = list(self._admin.listed(section, self.give_way, **key))
            if not found:
                raise Refusal(Reply.NOT_FOUND, "Not Found")
            for definition in found:
                self._admin.revoke(definition, self.give_way)
                log.info("user %r has deleted %r", self.user, definition)
            self._admin.follow(self.give_way)

    def import_definitions(self, document: Any, vhost: str | None = None) -> None:
        self.require("administrator")
        if vhost is not None:
            self._vhost(vhost)
        with self._changing():
            loading.add(self._admin, read_import(document, vhost, self.give_way), self.give_way)
            into = "" if vhost is None else f" into vhost {vhost!r}"
            log.info("user %r has imported definitions%s", self.user, into)

    def export_definitions(self, vhost: str | None = None) -> Sections:
        self.require("administrator")
        with _as_refusal():
            if vhost is None:
                return loading.export_all(self._admin, True, self.give_way)
            inside = [d for each in VHOST_SETTINGS for d in self._admin.registry.find(each, vhost)]
            whole = export([self._vhost(vhost)], inside, self.give_way)
        own = ("parameters", "policies", "exchanges", "queues", "bindings")
        return {section: map(_without_vhost, whole[section]) for section in own}

    @contextmanager
    def _changing(self) -> Iterator[None]:
        store = self._admin.services.store
        if store.failure is not None:
            raise _cannot_write(store)
        with _as_refusal():
            yield
        wait_for_sync(store)

    # Connections

    def close_connections(
        self, reason: str, id: int | None = None, user: str | None = None
    ) -> None:
        """Only an administrator may close those of other users."""
        self.require("management" if user in (None, self.user) else "administrator")
        own_only = not self.has_tag("administrator")
        which = f"connection {id}" if user is None else f"the connections of {user!r}"
        log.info("user %r is closing %s", self.user, which)
        self._admin.clients.close_connections(reason, id=id, user=self.user if own_only else user)


class Visit:
    """An operator in one virtual host."""

    def __init__(self, admin: Administration, user: str, vhost: VirtualHost, pause: Pause) -> None:
        self.vhost = vhost
        self.permits = Permits(admin.access, user, vhost.name)
        self.owner = object()
        self._user = user
        self._pause = pause

    def permit(self, action: Action, kind: Resource, name: str) -> None:
        self.permits.check(action, kind, name)
        if self.vhost.deleted:
            raise Refusal(Reply.NOT_FOUND, "vhost_not_found")

    def note(self, deed: str, *names: str) -> None:
        log.info(f"user %r has {deed} in vhost %r", self._user, *names, self.vhost.name)

    def give_way(self) -> None:
        self._pause()

    def complete(self, task: Task) -> None:
        done, scheduler = Event(), self.vhost.services.scheduler
        scheduler.begin_slice()
        scheduler.start(task, done.set)
        done.wait()

    def wait_for_sync(self) -> None:
        wait_for_sync(self.vhost.services.store)


def wait_for_sync(store: Store) -> None:
    if store.has_unsynced():
        synced: AsyncResult[bool] = AsyncResult()
        store.when_synced(synced.set)
        if not synced.get():
            raise _cannot_write(store)


def _without_vhost(entry: dict[str, Any]) -> dict[str, Any]:
    del entry["vhost"]
    return entry


def _cannot_write(store: Store) -> Refusal:
    why = store.failure or store.refusal
    return Refusal(Reply.INTERNAL_ERROR, f"cannot write to the disk: {why}")


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except BrokerError as error:
        raise Refusal(Reply.PRECONDITION_FAILED, str(error)) from None
