"""Publishing a message, and getting some from a queue."""

from __future__ import annotations

import base64
import codecs
import json
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import fields
from itertools import chain
from typing import Any

from werkzeug import Response
from werkzeug.wsgi import ClosingIterator

from amqpg.broker.http.api.body import MAX_LARGE_BODY, Body
from amqpg.broker.http.api.endpoint import Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import bad_request, lacking, not_allowed, unavailable
from amqpg.broker.http.api.tables import checked_table, to_json
from amqpg.broker.http.streaming import chunks
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.local import Fetched, LocalChannel, Published
from amqpg.codec.properties import Properties
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_short_string

log = logging.getLogger("amqpg.broker")
routes = Routes()

_PROPERTIES = [field.name for field in fields(Properties)]
_ACK_MODES = (
    "ack_requeue_true",
    "ack_requeue_false",
    "reject_requeue_true",
    "reject_requeue_false",
)
#: How much of a payload is converted between two pauses.
PIECE = 128 * 1024


def _open_channel(call: Call, vhost: str) -> LocalChannel:
    call.operator.enter(vhost)
    address = str(call.request.remote_addr), int(call.request.environ["REMOTE_PORT"])
    return LocalChannel(call.node.context, call.user, call.vhost(vhost), address, call.pause)


# Publishing


@routes.add("POST", "exchanges/<vhost>/<exchange:name>/publish", max_body=MAX_LARGE_BODY)
def publish(call: Call, vhost: str, name: str) -> Answer:
    """It answers as a confirm would: once the message is on the disk, if it is to be there."""
    body = call.body().require("routing_key", "properties", "payload", "payload_encoding")
    key, properties = body.get("routing_key", ""), _read_properties(body)
    encode_short_string(key, "routing_key")
    payload = _read_payload(body, call.pause)
    if name not in call.vhost(vhost).exchanges:
        raise lacking("exchange_not_found")
    with closing(_open_channel(call, vhost)) as channel:
        if call.node.alarms.raised:
            raise unavailable(f"publishers are paused: {call.node.alarms.reason}")
        try:
            outcome = channel.publish(name, key, properties, payload)
        except Refusal as refusal:
            raise bad_request(f"{refusal.code.value} {refusal}") from None
    if outcome is Published.REFUSED:
        raise bad_request("rejected Unable to publish message. Check queue limits.")
    log.info("user %r published a message to exchange %r in vhost %r", call.user, name, vhost)
    return {"routed": outcome is Published.ROUTED}


def _read_properties(body: Body) -> Properties:
    given: dict[str, Any] = body.get("properties", {})
    values = {name: given.get(name) for name in _PROPERTIES}
    if values["headers"] is not None:
        values["headers"] = checked_table(Body(given).get("headers", {}), "headers")
    return Properties(**values)


def _read_payload(body: Body, pause: Pause) -> list[bytes]:
    text, encoding = body.get("payload", ""), body.get("payload_encoding", "")
    pieces = (text[at : at + PIECE] for at in paced(range(0, len(text), PIECE), pause))
    try:
        if encoding == "string":
            return [piece.encode() for piece in pieces]
        if encoding == "base64":
            return list(_from_base64(pieces))
    except ValueError as error:
        raise bad_request(f"the payload is not {encoding}: {error}") from None
    raise bad_request("payload_encoding must be string or base64")


def _from_base64(pieces: Iterator[str]) -> Iterator[bytes]:
    """It may be broken into lines."""
    rest = ""
    for piece in pieces:
        rest += "".join(piece.split())
        whole = len(rest) - len(rest) % 4
        yield base64.b64decode(rest[:whole], validate=True)
        rest = rest[whole:]
    yield base64.b64decode(rest, validate=True)


# Getting


@routes.add("POST", "queues/<vhost>/<name>/get")
def get(call: Call, vhost: str, name: str) -> Answer:
    body = call.body().require("ackmode", "count", "encoding")
    count, truncate = body.count("count") or 0, body.count("truncate")
    mode, encoding = body.get("ackmode", ""), body.get("encoding", "")
    if mode not in _ACK_MODES:
        valid = ", ".join(_ACK_MODES)
        raise bad_request(f"Invalid ackmode value: {mode:.100}. Valid values are: {valid}")
    check_encoding(encoding)
    if name not in call.vhost(vhost).queues:
        raise lacking("queue_not_found")

    def answer() -> Generator[bytes, None, None]:
        """Nothing is settled before all is sent, so a caller who hangs up early loses nothing."""
        with closing(_open_channel(call, vhost)) as channel:
            message = channel.get(name, truncate) if count else None
            yield b"["
            sent = 0
            while message is not None:
                yield from chunks(message_pieces(message, encoding, call.pause, bool(sent)))
                sent += 1
                message = channel.get(name, truncate) if sent < count else None
            if sent:
                channel.settle(mode.startswith("ack"), requeue=mode.endswith("true"))
                text = "user %r got %d messages from queue %r in vhost %r, with %s"
                log.info(text, call.user, sent, name, vhost, mode)
        yield b"]"

    return Response(begun(answer()), mimetype="application/json")


def check_encoding(encoding: str) -> str:
    if encoding not in ("auto", "base64"):
        raise bad_request("Unsupported encoding. Please use auto or base64.")
    return encoding


def begun(pieces: Generator[bytes, None, None]) -> Iterator[bytes]:
    """Run up to the first piece now, while a refusal can still choose the status."""
    try:
        first = next(pieces)
    except Refusal as refusal:
        if refusal.code is Reply.ACCESS_REFUSED:
            raise not_allowed(str(refusal)) from None
        if refusal.code is Reply.RESOURCE_LOCKED:
            raise bad_request(f"{refusal.code.value} {refusal}") from None
        raise
    return ClosingIterator(chain([first], _until_refused(pieces)), pieces.close)


def _until_refused(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """If the queue or the permission goes midway, only a broken answer can tell the caller."""
    try:
        yield from pieces
    except Refusal as refusal:
        raise ConnectionAbortedError(str(refusal)) from None


def message_pieces(
    message: Fetched, encoding: str, pause: Pause, follows: bool, more: Row | None = None
) -> Iterator[str]:
    is_text = encoding == "auto" and _is_utf8(message.body, pause)
    values = ((name, getattr(message.properties, name)) for name in _PROPERTIES)
    about = {
        **(more or {}),
        "payload_bytes": message.size,
        "redelivered": message.redelivered,
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "message_count": message.remaining,
        "properties": to_json({name: value for name, value in values if value is not None}),
        "payload_encoding": "string" if is_text else "base64",
    }
    yield f'{"," if follows else ""}{json.dumps(about, separators=(",", ":"))[:-1]},"payload":"'
    if is_text:
        for text in codecs.iterdecode(paced(message.body, pause), "utf-8"):
            yield json.dumps(text)[1:-1]
    else:
        yield from _to_base64(paced(message.body, pause))
    yield '"}'


def _is_utf8(body: list[bytes], pause: Pause) -> bool:
    try:
        for _ in codecs.iterdecode(paced(body, pause), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _to_base64(pieces: Iterator[bytes]) -> Iterator[str]:
    rest = b""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % 3
        yield base64.b64encode(rest[:whole]).decode()
        rest = rest[whole:]
    yield base64.b64encode(rest).decode()
