"""Vhosts, users, permissions, policies, limits and parameters.

Each is an entry of a definitions file's section, so a PUT joins the names in its path to its body.
The operator checks the entry, and who may see or change it.
"""

from __future__ import annotations

from functools import partial
from operator import itemgetter
from typing import Any

from amqpg.broker.http.api.body import check_patterns
from amqpg.broker.http.api.endpoint import NODE_NAME, Answer, Call, Routes, Row, put_answer
from amqpg.broker.http.api.errors import bad_request, not_found
from amqpg.broker.http.api.listing import in_order, listing
from amqpg.broker.http.api.rates import VHOST_DEPTH, VHOST_TRAFFIC
from amqpg.broker.model.pausing import paced
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import KEY_FIELDS
from amqpg.codec.replies import Reply

routes = Routes()

_ADMINISTRATOR = "administrator"
_name_of = itemgetter("name")


def _entries(call: Call, section: str, **key: str) -> list[Row]:
    """In order. The vhost or the user that the key names must exist."""
    if "vhost" in key:
        call.vhost(key["vhost"])
    if "user" in key:
        call.operator.entry("users", name=key["user"])
    found = call.operator.entries(section, **key)
    return list(in_order(found, itemgetter(*KEY_FIELDS[section]), call.pause))


def _list(section: str, call: Call, **key: str) -> Answer:
    return listing(call, _entries(call, section, **key), dict)


def _show(section: str, call: Call, **key: str) -> Answer:
    return call.operator.entry(section, **key)


def _put(section: str, required: tuple[str, ...], call: Call, **key: str) -> Answer:
    fields = call.body().require(*required).fields
    check_patterns(fields)
    return put_answer(call.operator.put(section, fields | key))


def _delete(section: str, call: Call, **key: str) -> Answer:
    call.operator.delete(section, **key)
    return None


def _serve_entry(section: str, path: str, required: tuple[str, ...], tag: str) -> None:
    routes.add("GET", path, tag=tag)(partial(_show, section))
    routes.add("PUT", path, tag=tag)(partial(_put, section, required))
    routes.add("DELETE", path, tag=tag)(partial(_delete, section))


# Virtual hosts

routes.add("PUT", "vhosts/<name>", tag=_ADMINISTRATOR)(partial(_put, "vhosts", ()))
routes.add("DELETE", "vhosts/<name>", tag=_ADMINISTRATOR)(partial(_delete, "vhosts"))


@routes.add("GET", "vhosts")
def list_vhosts(call: Call) -> Answer:
    return listing(call, _entries(call, "vhosts"), partial(_vhost, call), _name_of)


@routes.add("GET", "vhosts/<name>", tag=_ADMINISTRATOR)
def show_vhost(call: Call, name: str) -> Answer:
    return _vhost(call, call.operator.entry("vhosts", name=name))


def _vhost(call: Call, entry: Row) -> Row:
    metadata = {key: value for key, value in entry.items() if key != "name"}
    row = {**entry, "metadata": metadata, "tracing": False, "cluster_state": {NODE_NAME: "running"}}
    if vhost := call.node.context.vhosts.get(entry["name"]):
        row |= {
            **call.rates.of(VHOST_DEPTH, vhost),
            "message_stats": call.rates.of(VHOST_TRAFFIC, vhost),
        }
    return row


# Users

routes.add("DELETE", "users/<name>", tag=_ADMINISTRATOR)(partial(_delete, "users"))


@routes.add("GET", "users", tag=_ADMINISTRATOR)
def list_users(call: Call) -> Answer:
    return listing(call, _entries(call, "users"), partial(_user, call), _name_of)


@routes.add("GET", "users/without-permissions", tag=_ADMINISTRATOR)
def list_users_without_permissions(call: Call) -> Answer:
    permitted = {entry["user"] for entry in call.operator.entries("permissions")}
    found = [user for user in _entries(call, "users") if user["name"] not in permitted]
    return listing(call, found, partial(_user, call), _name_of)


@routes.add("GET", "users/<name>", tag=_ADMINISTRATOR)
def show_user(call: Call, name: str) -> Answer:
    return _user(call, call.operator.entry("users", name=name))


@routes.add("PUT", "users/<name>", tag=_ADMINISTRATOR)
def put_user(call: Call, name: str) -> Answer:
    fields = call.body().fields
    if fields.get("tags") is None:
        raise bad_request("tags_not_present")
    return put_answer(call.operator.put("users", fields | {"name": name}))


@routes.add("POST", "users/bulk-delete", tag=_ADMINISTRATOR)
def delete_users(call: Call) -> Answer:
    """Names that no user has are passed over."""
    names: list[Any] = call.body().require("users").get("users", [])
    if not all(isinstance(name, str) and name for name in names):
        raise bad_request("users must be a list of names")
    # Callers come last, since the loss of their own rights would leave the others undeleted.
    for name in paced(sorted(names, key=lambda name: name == call.user), call.pause):
        _delete_if_there(call, "users", name=name)
    return None


def _user(call: Call, entry: Row) -> Row:
    limits = call.node.context.access.registry.find("user_limits", entry["name"])
    return {**entry, "limits": {each.entry["name"]: each.entry["value"] for each in limits}}


def _delete_if_there(call: Call, section: str, **key: str) -> None:
    try:
        call.operator.delete(section, **key)
    except Refusal as refusal:
        if refusal.code is not Reply.NOT_FOUND:
            raise


# Permissions

for _section, _path in ("permissions", "permissions"), ("topic_permissions", "topic-permissions"):
    _paths = _path, f"vhosts/<vhost>/{_path}", f"users/<user>/{_path}"
    routes.add("GET", *_paths, tag=_ADMINISTRATOR)(partial(_list, _section))

_PATTERNS = ("configure", "write", "read")
_serve_entry("permissions", "permissions/<vhost>/<user>", _PATTERNS, _ADMINISTRATOR)

_TOPIC = "topic-permissions/<vhost>/<user>"
_TOPIC_FIELDS = ("exchange", "write", "read")
routes.add("PUT", _TOPIC, tag=_ADMINISTRATOR)(partial(_put, "topic_permissions", _TOPIC_FIELDS))
routes.add("DELETE", _TOPIC, f"{_TOPIC}/<exchange>", tag=_ADMINISTRATOR)(
    partial(_delete, "topic_permissions")
)


@routes.add("GET", _TOPIC, f"{_TOPIC}/<exchange>", tag=_ADMINISTRATOR)
def show_topic_permissions(call: Call, **key: str) -> Answer:
    if not (found := _entries(call, "topic_permissions", **key)):
        raise not_found()
    return listing(call, found, dict)


# Policies

for _section, _path, _tag in (
    ("policies", "policies", "policymaker"),
    ("operator_policies", "operator-policies", _ADMINISTRATOR),
):
    routes.add("GET", _path, f"{_path}/<vhost>")(partial(_list, _section))
    _serve_entry(_section, f"{_path}/<vhost>/<name>", ("pattern", "definition"), _tag)


# Limits


def _limits(call: Call, owner: str, **key: str) -> list[Row]:
    """One row for each vhost or user that has any."""
    values: dict[str, Row] = {}
    for entry in _entries(call, f"{owner}_limits", **key):
        values.setdefault(entry[owner], {})[entry["name"]] = entry["value"]
    return [{owner: name, "value": value} for name, value in values.items()]


def _list_limits(owner: str, call: Call, **key: str) -> Answer:
    return listing(call, _limits(call, owner, **key), dict)


def _put_limit(owner: str, call: Call, **key: str) -> Answer:
    _put(f"{owner}_limits", ("value",), call, **key)
    return None


def _delete_limit(owner: str, call: Call, **key: str) -> Answer:
    call.operator.entry(f"{owner}s", name=key[owner])
    _delete_if_there(call, f"{owner}_limits", **key)
    return None


for _owner in ("vhost", "user"):
    _path = f"{_owner}-limits/<{_owner}>"
    routes.add("GET", f"{_owner}-limits", _path)(partial(_list_limits, _owner))
    routes.add("PUT", f"{_path}/<name>", tag=_ADMINISTRATOR)(partial(_put_limit, _owner))
    routes.add("DELETE", f"{_path}/<name>", tag=_ADMINISTRATOR)(partial(_delete_limit, _owner))


# Parameters

routes.add("GET", "global-parameters", tag="policymaker")(partial(_list, "global_parameters"))
_serve_entry("global_parameters", "global-parameters/<name>", ("value",), "policymaker")


@routes.add(
    "GET",
    "parameters",
    "parameters/<component>",
    "parameters/<component>/<vhost>",
    tag="policymaker",
)
def list_parameters(call: Call, component: str | None = None, **key: str) -> Answer:
    """RabbitMQ keeps limits and operator policies as parameters, beside those of its plugins."""
    limits = _limits(call, "vhost", **key)
    rows = [{**row, "component": "vhost-limits", "name": "limits"} for row in limits]
    for policy in _entries(call, "operator_policies", **key):
        identity = {"vhost": policy.pop("vhost"), "name": policy.pop("name")}
        rows.append({**identity, "component": "operator_policy", "value": policy})
    return listing(call, [row for row in rows if component in (None, row["component"])], dict)
