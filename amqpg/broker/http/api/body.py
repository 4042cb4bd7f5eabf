"""A request's JSON body: read a slice at a time, and taken apart field by field."""

from __future__ import annotations

from typing import IO, Any, TypeVar

import rapidjson

from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.model.pausing import Pause
from amqpg.codec.tables import MAX_DEPTH

T = TypeVar("T")

#: The most bytes in a body; and in one that holds a message or a definitions file.
MAX_BODY = 1 << 20
MAX_LARGE_BODY = 32 << 20
#: The most values in a body. Whoever takes one may then work through it without a pause.
MAX_VALUES = 5000

_CHUNK = 16 * 1024
_KINDS = {str: "text", list: "a list", dict: "an object"}


class _Chunks:
    """What the parser reads from. The parser is in C, and these reads are its only pauses."""

    def __init__(self, stream: IO[bytes], pause: Pause) -> None:
        self._stream = stream
        self._pause = pause
        self.size = 0

    def read(self, size: int) -> bytes:
        self._pause()
        data = self._stream.read(size)
        self.size += len(data)
        return data


def read_body(stream: IO[bytes], pause: Pause) -> Body:
    """No body at all stands for an empty object."""
    source = _Chunks(stream, pause)
    try:
        fields = rapidjson.load(source, number_mode=rapidjson.NM_NONE, chunk_size=_CHUNK)
    except (ValueError, RecursionError) as error:
        if source.size:
            raise bad_request(f"not_json: {error}") from None
        fields = {}
    if not isinstance(fields, dict):
        raise bad_request("not_json: the body must be a JSON object")
    _check_size(fields)
    return Body(fields)


def _check_size(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    count = 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, (dict, list)):
                count += len(value)
                if count > MAX_VALUES:
                    raise bad_request(f"the body holds more than {MAX_VALUES} values")
                inner += value.values() if isinstance(value, dict) else value
        level = inner
    if level:
        raise bad_request(f"the body is nested more than {MAX_DEPTH} deep")


class Body:
    """A field that is null counts as absent. Flags and numbers may be written as text."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def require(self, *keys: str) -> Body:
        if missing := [f"{{key_missing,{key}}}" for key in keys if self.fields.get(key) is None]:
            raise bad_request(f"[{','.join(missing)}]")
        return self

    def get(self, key: str, default: T) -> T:
        """A field of the same type as `default`."""
        value = self.fields.get(key)
        if value is None or (value == [] and default == {}):  # how Erlang writes an empty table
            return default
        if not isinstance(value, type(default)):
            raise bad_request(f"{key} must be {_KINDS[type(default)]}")
        return value

    def flag(self, key: str) -> bool:
        value = self.fields.get(key)
        if not (value is None or isinstance(value, bool) or value in ("true", "false")):
            raise bad_request(f"{key} must be true or false")
        return value in (True, "true")

    def count(self, key: str) -> int | None:
        value = self.fields.get(key)
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:
            value = int(value)
        if value is not None and (type(value) is not int or value < 0):
            raise bad_request(f"{key} must be a whole number from 0 up")
        return value
