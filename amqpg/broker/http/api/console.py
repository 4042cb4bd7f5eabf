"""The console's page, and what it needs beside the API. Only the page calls these endpoints.

It sends every request to `/console`, with the API's path in the query. Proxies and browsers tidy
paths, which would break the vhost `%2F`, or a queue named `..`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from werkzeug import Request, Response

from amqpg.broker.access.control import Action, Resource
from amqpg.broker.http import page
from amqpg.broker.http.api.body import check_pattern
from amqpg.broker.http.api.endpoint import Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.http.api.listing import pattern_filter
from amqpg.broker.http.api.topology import existing_queue
from amqpg.broker.model.pausing import paced
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.stats import Stats

routes = Routes()

PATH = "/console"
_HTML = page.html("console")


def wants_page(request: Request) -> bool:
    return request.path == "/" and request.method in ("GET", "HEAD")


def page_response() -> Response:
    """It holds no figures, so it needs no login, and any site may link to it."""
    return Response(_HTML, headers={"Content-Security-Policy": page.POLICY}, mimetype="text/html")


def requested_path(request: Request) -> str | None:
    """The API's path, if the page has made this request."""
    if request.path != PATH:
        return None
    path = request.args.get("path", "")
    if not path.isascii():
        raise bad_request("the names in path must be escaped")
    return f"/api/{path}"


@routes.add("GET", "console/figures")
def figures(call: Call) -> Answer:
    operator, vhosts = call.operator, {vhost.name for vhost in call.vhosts(None)}
    user = None if operator.has_tag("monitoring") else call.user
    stats = Stats(call.node, None, vhosts, call.pause, user)
    row = stats.summary() | stats.listings()
    row["history"] = call.history.series(vhosts)
    row["user"] = {"name": call.user, "tags": operator.tags}
    row["policies"] = paced(operator.entries("policies"), call.pause)
    if operator.has_tag("administrator"):
        row["users"] = _users(call)
    return row


def _users(call: Call) -> Iterator[Row]:
    users, vhosts = call.operator.entries("users"), defaultdict(list)
    for entry in paced(call.operator.entries("permissions"), call.pause):
        vhosts[entry["user"]].append(entry["vhost"])
    return (
        {"name": user["name"], "tags": user["tags"], "vhosts": vhosts[user["name"]]}
        for user in paced(users, call.pause)
    )


@routes.add("GET", "console/rights/<vhost>/<name>")
def rights(call: Call, vhost: str, name: str) -> Answer:
    """Which actions to offer on a queue. Each is checked again when it is taken."""
    is_shared = existing_queue(call, vhost, name).owner is None

    def may(action: Action, kind: Resource, name: str) -> bool:
        try:
            call.operator.enter(vhost).permit(action, kind, name)
        except Refusal:
            return False
        return True

    return {
        "configure": is_shared and may("configure", "queue", name),
        "read": is_shared and may("read", "queue", name),
        "write": may("write", "exchange", ""),
    }


@routes.add("GET", "console/matches/<vhost>", tag="policymaker")
def matches(call: Call, vhost: str) -> Answer:
    """How much a policy with this pattern would govern."""
    pattern = call.request.args.get("pattern", "")
    check_pattern(pattern, "pattern")
    is_match = pattern_filter(pattern, "pattern")
    queues = paced(call.vhost(vhost).queues.values(), call.pause)
    found = [queue for queue in queues if is_match(queue.spec.name)]
    ready, size = sum([queue.count for queue in found]), sum([queue.size for queue in found])
    return {"queues": len(found), "ready": ready, "ready_bytes": size}
