"""Definitions files, in and out."""

from __future__ import annotations

from typing import Any

from amqpg.broker.definitions.parsing import parse
from amqpg.broker.http.api.body import (
    MAX_FILE_VALUES,
    MAX_LARGE_BODY,
    MAX_VALUES,
    BoundedReader,
    check_patterns,
    check_size,
)
from amqpg.broker.http.api.endpoint import Answer, Call, Routes
from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.http.api.listing import json_response
from amqpg.errors import BrokerError

routes = Routes()

_PATHS = ("definitions", "definitions/<vhost>")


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
    data = b"".join(iter(BoundedReader(stream, call.pause, MAX_FILE_VALUES).read, b""))
    try:
        document = parse(data, call.pause)
    except BrokerError as error:
        raise bad_request(f"failed_to_parse_json: {error}") from None
    if isinstance(document, dict):
        _check_entries(document, call)
    call.operator.import_definitions(document, vhost)
    return None


def _check_entries(document: dict[str, Any], call: Call) -> None:
    """Each is held to the limits of the PUT that would make it."""
    if len(document) > MAX_VALUES:
        raise bad_request(f"the file has more than {MAX_VALUES} sections")
    for section, entries in document.items():
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            call.pause()
            check_size(entry, f"{section:.50}[{number}]")
            if isinstance(entry, dict):
                check_patterns(entry)
