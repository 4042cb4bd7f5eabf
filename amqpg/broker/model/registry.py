"""The definitions that are not topology: vhosts, users, permissions, policies, limits, parameters.

Each is an entry as a definitions file has it, checked and in one normal form. Whatever is derived
from them is cached under the registry's `revision`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

Key = tuple[str, ...]

#: The fields that identify an entry of each section. What grants access stands last, so that in
#: this order of adding, nobody is let in before the restrictions on them are in place.
KEY_FIELDS: dict[str, Key] = {
    "vhosts": ("name",),
    "deleted_users": ("name",),  # whom an authenticator would otherwise let do everything
    "users": ("name",),
    "global_parameters": ("name",),
    "policies": ("vhost", "name"),
    "operator_policies": ("vhost", "name"),
    "vhost_limits": ("vhost", "name"),
    "user_limits": ("user", "name"),
    "topic_permissions": ("vhost", "user", "exchange"),
    "permissions": ("vhost", "user"),
}
POLICIES = ("policies", "operator_policies")
#: The sections that say how a vhost behaves, whoever uses it.
VHOST_SETTINGS = (*POLICIES, "vhost_limits")


class Origin(Enum):
    #: Made at run time. Only these are kept in the data directory.
    STORED = "stored"
    #: A definitions file or an option owns it, and gives it anew at each start and reload.
    GIVEN = "given"
    #: It stands in for what nobody has defined, and is stored once it is changed.
    IMPLIED = "implied"


@dataclass(frozen=True, slots=True)
class Definition:
    section: str
    entry: Mapping[str, Any]
    origin: Origin = Origin.STORED

    @property
    def key(self) -> Key:
        return tuple([self.entry[field] for field in KEY_FIELDS[self.section]])

    def __repr__(self) -> str:  # a user's entry holds a password hash
        fields = ", ".join(f"{field} {self.entry[field]!r}" for field in KEY_FIELDS[self.section])
        return f"{self.section} ({fields})"


#: Tells the store that a stored definition, or none, is replaced by another, or by none.
Record = Callable[[Definition | None, Definition | None], None]


class Registry:
    def __init__(self) -> None:
        self.revision = 0
        #: By section, by the first part of the key, and by the whole key.
        self._groups: dict[str, dict[str, dict[Key, Definition]]] = {s: {} for s in KEY_FIELDS}
        self._record: Record = lambda old, new: None

    def restore(self, stored: Iterable[Definition], record: Record) -> None:
        for definition in stored:
            self.put(definition)
        self._record = record

    def get(self, section: str, *key: str) -> Definition | None:
        group = self._groups[section].get(key[0])
        return None if group is None else group.get(key)

    def entry(self, section: str, *key: str) -> Mapping[str, Any]:
        """An empty one if there is none."""
        definition = self.get(section, *key)
        return {} if definition is None else definition.entry

    def find(self, section: str, first: str | None = None) -> list[Definition]:
        """All of a section, or those whose key begins with `first`."""
        groups = self._groups[section]
        if first is not None:
            return list(groups.get(first, {}).values())
        return [definition for group in groups.values() for definition in group.values()]

    def all(self) -> list[Definition]:
        return [definition for section in KEY_FIELDS for definition in self.find(section)]

    def names(self, section: str) -> list[str]:
        return list(self._groups[section])

    def limit(self, section: str, owner: str, name: str) -> float:
        """A vhost's or a user's limit, which is infinite unless it is set."""
        value: int = self.entry(section, owner, name).get("value", -1)
        return float("inf") if value < 0 else value

    def put(self, definition: Definition) -> None:
        key = definition.key
        group = self._groups[definition.section].setdefault(key[0], {})
        old, group[key] = group.get(key), definition
        self._changed(old, definition)

    def remove(self, definition: Definition) -> None:
        key, groups = definition.key, self._groups[definition.section]
        old = groups[key[0]].pop(key)
        if not groups[key[0]]:
            del groups[key[0]]
        self._changed(old, None)

    def _changed(self, old: Definition | None, new: Definition | None) -> None:
        self.revision += 1
        old, new = (d if d and d.origin is Origin.STORED else None for d in (old, new))
        if old is not new:
            self._record(old, new)
