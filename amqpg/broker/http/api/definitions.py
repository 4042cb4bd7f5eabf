"""Definitions files, in and out."""

from __future__ import annotations

from functools import partial

from amqpg.broker.definitions.parsing import parse
from amqpg.broker.http.api.body import MAX_LARGE_BODY
from amqpg.broker.http.api.endpoint import Answer, Call, Routes
from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.http.api.listing import json_response
from amqpg.errors import BrokerError

routes = Routes()

_PATHS = ("definitions", "definitions/<vhost>")
_CHUNK = 64 * 1024


@routes.add("GET", *_PATHS, tag="administrator")
def export_definitions(call: Call, vhost: str | None = None) -> Answer:
    return json_response(call.operator.export_definitions(vhost))


@routes.add("POST", *_PATHS, tag="administrator", max_body=MAX_LARGE_BODY)
def import_definitions(call: Call, vhost: str | None = None) -> Answer:
    """The file is the body, or a form's field called `file`."""
    request = call.request
    stream = request.stream
    if request.mimetype == "multipart/form-data":
        if "file" not in request.files:
            raise bad_request("the form has no file called 'file'")
        stream = request.files["file"].stream
    try:
        document = parse(b"".join(iter(partial(stream.read, _CHUNK), b"")), call.pause)
    except BrokerError as error:
        raise bad_request(f"failed_to_parse_json: {error}") from None
    call.operator.import_definitions(document, vhost)
    return None
