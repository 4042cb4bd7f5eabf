"""Health checks. One that fails answers 503, with the reason."""

from __future__ import annotations

import time
from typing import Any

from amqpg.broker.http.api.endpoint import NODE_NAME, Answer, Call, Routes
from amqpg.broker.http.api.errors import bad_request, not_found
from amqpg.broker.http.api.listing import json_response

routes = Routes()

_CHECKS = "health/checks"
_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
_PROTOCOLS = {"amqp091": "amqp", "amqp0-9-1": "amqp", "amqps": "amqp/ssl", "amqp/tls": "amqp/ssl"}


def _verdict(trouble: str | None, **details: Any) -> Answer:
    if trouble is None:
        return {"status": "ok"}
    return json_response({"status": "failed", "reason": trouble, **details}, 503)


def _store_trouble(call: Call) -> str | None:
    failure = call.node.services.store.failure
    return failure and f"cannot write to the disk: {failure}"


def _alarm_trouble(call: Call) -> str | None:
    return "There are alarms in effect on the node" if call.node.alarms.raised else None


def _limit_trouble(call: Call) -> str | None:
    return "node connection limit is reached" if call.node.context.is_full() else None


@routes.add("GET", "aliveness-test/<vhost>")
def aliveness(call: Call, vhost: str) -> Answer:
    call.vhost(vhost)
    return _verdict(_store_trouble(call) or _alarm_trouble(call))


@routes.add("GET", "healthchecks/node", "healthchecks/node/<name>")
def node(call: Call, name: str = NODE_NAME) -> Answer:
    """The oldest check, which answers 200 either way."""
    if name != NODE_NAME:
        raise not_found()
    trouble = _store_trouble(call) or _alarm_trouble(call)
    return {"status": "failed", "reason": trouble} if trouble else {"status": "ok"}


@routes.add("GET", f"{_CHECKS}/alarms", f"{_CHECKS}/local-alarms")
def alarms(call: Call) -> Answer:
    raised = [{"node": NODE_NAME, "resource": name} for name in call.node.alarms.raised]
    return _verdict(_alarm_trouble(call), alarms=raised)


@routes.add("GET", f"{_CHECKS}/virtual-hosts", f"{_CHECKS}/is-in-service")
def in_service(call: Call) -> Answer:
    return _verdict(_store_trouble(call))


@routes.add("GET", f"{_CHECKS}/below-node-connection-limit")
def below_connection_limit(call: Call) -> Answer:
    return _verdict(_limit_trouble(call))


@routes.add("GET", f"{_CHECKS}/ready-to-serve-clients")
def ready(call: Call) -> Answer:
    return _verdict(_store_trouble(call) or _limit_trouble(call))


@routes.add("GET", f"{_CHECKS}/node-is-quorum-critical", f"{_CHECKS}/node-is-mirror-sync-critical")
def critical(call: Call) -> Answer:
    return {"status": "ok", "reason": "single node cluster"}


@routes.add("GET", f"{_CHECKS}/port-listener/<int:port>")
def port_listener(call: Call, port: int) -> Answer:
    ports = [each.number for each in call.ports]
    if port in ports:
        return {"status": "ok", "port": port}
    return _verdict("No active listener", missing=port, ports=ports)


@routes.add("GET", f"{_CHECKS}/protocol-listener/<names>")
def protocol_listener(call: Call, names: str) -> Answer:
    protocols = [each.protocol for each in call.ports]
    missing = [n for n in names.lower().split(",") if _PROTOCOLS.get(n, n) not in protocols]
    if not missing:
        return {"status": "ok", "protocols": protocols}
    return _verdict("No active listener", missing=missing, protocols=protocols)


@routes.add("GET", f"{_CHECKS}/certificate-expiration/<int(max=1000000):within>/<unit>")
def certificate_expiration(call: Call, within: int, unit: str) -> Answer:
    if unit not in _DAYS:
        raise bad_request(f"Time unit not recognised. Supported units: {', '.join(_DAYS)}.")
    ends = call.certificate_ends
    is_expiring = ends is not None and ends < time.time() + within * _DAYS[unit] * 86400
    return _verdict("Certificates expiring" if is_expiring else None)
