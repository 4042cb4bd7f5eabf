"""Bindings. As in RabbitMQ, every queue is listed as bound to the default exchange."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from urllib.parse import quote, quote_plus, unquote_plus

from werkzeug import Response

from amqpg.broker.http.api.endpoint import Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import not_found
from amqpg.broker.http.api.listing import in_order, listing
from amqpg.broker.http.api.tables import checked_table, to_json
from amqpg.broker.model.exchange import Binding, binding_key
from amqpg.broker.model.pausing import paced
from amqpg.broker.model.storage import BindingSpec
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.operations import topology
from amqpg.codec.tables import encode_short_string

routes = Routes()

_BETWEEN = "bindings/<vhost>/e/<exchange:source>/<any(q, e):kind>/<destination>"
_ORDER = attrgetter("source", "to_exchange", "destination", "routing_key")


@routes.add("GET", "bindings", "bindings/<vhost>")
def list_bindings(call: Call, vhost: str | None = None) -> Answer:
    found = (
        spec
        for host in call.vhosts(vhost)
        for source in in_order(host.exchanges, str, call.pause)
        for spec in _from(call, host, source)
    )
    return listing(call, found, _binding)


@routes.add("GET", "exchanges/<vhost>/<exchange:name>/bindings/source")
def list_from_exchange(call: Call, vhost: str, name: str) -> Answer:
    return listing(call, _from(call, call.vhost(vhost), name), _binding)


@routes.add("GET", "exchanges/<vhost>/<exchange:name>/bindings/destination")
def list_to_exchange(call: Call, vhost: str, name: str) -> Answer:
    return listing(call, _to(call, call.vhost(vhost), "e", name), _binding)


@routes.add("GET", "queues/<vhost>/<name>/bindings")
def list_to_queue(call: Call, vhost: str, name: str) -> Answer:
    return listing(call, _to(call, call.vhost(vhost), "q", name), _binding)


@routes.add("GET", _BETWEEN)
def list_between(call: Call, **ends: str) -> Answer:
    return listing(call, _between(call, **ends), _binding)


@routes.add("POST", _BETWEEN)
def bind(call: Call, vhost: str, source: str, kind: str, destination: str) -> Answer:
    body = call.body()
    key = body.get("routing_key", "")
    arguments = checked_table(body.get("arguments", {}), "arguments")
    encode_short_string(key, "routing_key")
    spec = BindingSpec(vhost, source, destination, kind == "e", key, arguments)
    call.vhost(vhost)
    topology.bind(call.operator.enter(vhost), spec)
    location = (
        quote(p, "", errors="surrogateescape") for p in (destination, _properties_key(spec))
    )
    return Response(status=201, headers={"Location": "/".join(location)})


@routes.add("GET", f"{_BETWEEN}/<properties_key>")
def show_binding(call: Call, properties_key: str, **ends: str) -> Answer:
    return _binding(_find(_between(call, **ends), properties_key))


@routes.add("DELETE", f"{_BETWEEN}/<properties_key>")
def unbind(call: Call, properties_key: str, **ends: str) -> Answer:
    spec = _find(_between(call, **ends), properties_key)
    topology.unbind(call.operator.enter(spec.vhost), spec)
    return None


# Finding them


def _from(call: Call, vhost: VirtualHost, source: str) -> Iterator[BindingSpec]:
    if not source:
        return (_implicit(vhost, queue) for queue in in_order(vhost.queues, str, call.pause))
    exchange = vhost.exchanges.get(source)
    return _specs(call, exchange.bindings.values() if exchange else ())


def _to(call: Call, vhost: VirtualHost, kind: str, name: str) -> Iterator[BindingSpec]:
    end = vhost.queues.get(name) if kind == "q" else vhost.exchanges.get(name)
    implicit = [_implicit(vhost, name)] if end and kind == "q" else []
    return chain(implicit, _specs(call, end.incoming if end else ()))


def _between(
    call: Call, vhost: str, source: str, kind: str, destination: str
) -> Iterator[BindingSpec]:
    return (s for s in _to(call, call.vhost(vhost), kind, destination) if s.source == source)


def _implicit(vhost: VirtualHost, queue: str) -> BindingSpec:
    return BindingSpec(vhost.name, "", queue, False, queue)


def _specs(call: Call, bindings: Iterable[Binding]) -> Iterator[BindingSpec]:
    each = paced(bindings, call.pause)
    specs = (b.spec for b in each if not (b.source.deleted or b.destination.deleted))
    return in_order(specs, _ORDER, call.pause)


def _find(specs: Iterable[BindingSpec], properties_key: str) -> BindingSpec:
    """Clients also send a bare routing key here, without its escapes."""
    key, _, digest = properties_key.partition("~")
    key = unquote_plus(key, errors="surrogateescape")
    for spec in specs:
        if spec.routing_key == key and _digest(spec) == digest:
            return spec
    raise not_found()


# Describing them


def _properties_key(spec: BindingSpec) -> str:
    """What tells it from the other bindings between the same two ends."""
    key = quote_plus(spec.routing_key, errors="surrogateescape").replace("~", "%7E")
    return f"{key}~{_digest(spec)}" if spec.arguments or not key else key


def _digest(spec: BindingSpec) -> str:
    if not spec.arguments:
        return ""
    *_, arguments = binding_key(spec)
    return base64.urlsafe_b64encode(hashlib.sha256(arguments).digest()[:9]).decode()


def _binding(spec: BindingSpec) -> Row:
    return {
        "source": spec.source,
        "vhost": spec.vhost,
        "destination": spec.destination,
        "destination_type": "exchange" if spec.to_exchange else "queue",
        "routing_key": spec.routing_key,
        "arguments": to_json(spec.arguments),
        "properties_key": _properties_key(spec),
    }
