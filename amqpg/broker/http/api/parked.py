"""Looking at a queue's messages, and sending parked ones back. RabbitMQ has no such endpoints."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice

from werkzeug import Response

from amqpg.broker.http.api.endpoint import Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.http.api.messages import PIECE, begun, check_encoding, message_pieces
from amqpg.broker.http.api.topology import existing_queue
from amqpg.broker.http.streaming import chunks
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.queue import Queue
from amqpg.broker.operations import parked
from amqpg.broker.operations.browsing import browse
from amqpg.broker.operations.operator import Visit
from amqpg.broker.protocol.local import Fetched
from amqpg.codec.properties import decode_header

routes = Routes()

DEFAULT_COUNT = 20
MAX_GROUPS = 1000
_MAX_ORIGINS = 10
_ID = re.compile(r"[0-9]{1,20}-[0-9]{1,3}-[0-9]{1,20}")

_Seen = tuple[Entry, Message, parked.Failure]


def _readable(call: Call, vhost: str, name: str) -> Queue:
    existing_queue(call, vhost, name)
    visit = call.operator.enter(vhost)
    visit.permit("read", "queue", name)
    return visit.vhost.queue(name, visit.owner)


def _failures(call: Call, queue: Queue) -> Iterator[_Seen]:
    for entry, message in browse(queue, call.node.services.store, call.pause):
        yield entry, message, parked.failure_of(message, queue.spec.name)


def whole_number(call: Call, parameter: str, default: int) -> int:
    text = call.request.args.get(parameter, str(default))
    if not re.fullmatch("[0-9]{1,18}", text):
        raise bad_request(f"{parameter} must be a whole number, of 0 or more")
    return int(text)


@routes.add("GET", "queues/<vhost>/<name>/messages")
def look(call: Call, vhost: str, name: str) -> Answer:
    offset, count = whole_number(call, "offset", 0), whole_number(call, "count", DEFAULT_COUNT)
    truncate, error = whole_number(call, "truncate", 2**40), call.request.args.get("error")
    encoding = check_encoding(call.request.args.get("encoding", "auto"))
    queue, clock = _readable(call, vhost, name), call.node.services.timers.clock

    def pieces() -> Iterator[str]:
        chosen = (seen for seen in _failures(call, queue) if error in (None, seen[2].error))
        yield "["
        for at, (entry, message, failure) in enumerate(islice(chosen, offset, offset + count)):
            more: Row = {
                "id": parked.id_of(entry, message),
                "arrived": message.arrived,
                "age": max(0, clock() - message.arrived),
                "delivery_count": entry.returns,
                "error": failure.error,
                "origin": failure.origin,
            }
            if encoding == "base64":
                more["content_header"] = base64.b64encode(message.header).decode()
            remaining = max(0, queue.count - offset - at - 1)
            fetched = _fetched(entry, message, remaining, truncate, encoding)
            yield from message_pieces(fetched, encoding, call.pause, at > 0, more)
        yield "]"

    def answer() -> Generator[bytes, None, None]:
        yield from chunks(pieces())

    return Response(begun(answer()), mimetype="application/json")


def _fetched(entry: Entry, message: Message, remaining: int, keep: int, encoding: str) -> Fetched:
    body, end = message.body, min(keep, len(message.body))
    # Text that is cut in the middle of a character would pass for binary.
    while encoding == "auto" and max(0, keep - 3) < end < len(body) and body[end] & 0xC0 == 0x80:
        end -= 1
    kept = [body[at : min(at + PIECE, end)] for at in range(0, end, PIECE)]
    about = message.exchange, message.routing_key, entry.redelivered, remaining
    return Fetched(*about, decode_header(message.header)[1], len(body), kept)


@routes.add("GET", "queues/<vhost>/<name>/errors")
def list_errors(call: Call, vhost: str, name: str) -> Answer:
    groups: dict[str, Row] = {}
    total = 0
    for _, message, failure in _failures(call, _readable(call, vhost, name)):
        total += 1
        if failure.error not in groups and len(groups) < MAX_GROUPS:
            start = {"error": failure.error, "count": 0, "first": message.arrived, "origins": []}
            groups[failure.error] = start
        if group := groups.get(failure.error):
            group["count"] += 1
            group["last"], origins = message.arrived, group["origins"]
            if failure.origin and failure.origin not in origins and len(origins) < _MAX_ORIGINS:
                origins.append(failure.origin)
    return {"count": total, "groups": iter(sorted(groups.values(), key=lambda g: -g["count"]))}


def _act(
    action: Callable[[Visit, str, parked.Selection], parked.Outcome],
    call: Call,
    vhost: str,
    name: str,
) -> Answer:
    selection = _read_selection(call)
    existing_queue(call, vhost, name)
    outcome = action(call.operator.enter(vhost), name, selection)
    left = [{"reason": reason, "count": count} for reason, count in outcome.left.items()]
    return {"done": outcome.done, "left": left}


def _read_selection(call: Call) -> parked.Selection:
    body = call.body()
    has_ids, has_error = (body.fields.get(key) is not None for key in ("ids", "error"))
    if has_ids + has_error + body.flag("all") != 1:
        raise bad_request('choose the messages with one of "ids", "error" and "all": true')
    ids: list[str] = body.get("ids", [])
    if not all(isinstance(each, str) and _ID.fullmatch(each) for each in ids):
        raise bad_request("ids must be a list of those that looking at the messages gave")
    error = body.get("error", "") if has_error else None
    return parked.Selection(frozenset(ids) if has_ids else None, error, body.count("limit"))


routes.add("POST", "queues/<vhost>/<name>/send-back")(partial(_act, parked.send_back))
routes.add("POST", "queues/<vhost>/<name>/discard")(partial(_act, parked.discard))
