"""A request's JSON body: read a slice at a time, and taken apart field by field."""

from __future__ import annotations

import codecs
from typing import IO, Any, TypeVar

import rapidjson

from amqpg.broker.http.api.errors import bad_request
from amqpg.broker.model.pausing import Pause
from amqpg.codec.tables import MAX_DEPTH

T = TypeVar("T")

#: The most bytes in a body; and in one that holds a message or a definitions file.
MAX_BODY = 1 << 20
MAX_LARGE_BODY = 32 << 20
#: The most values in a body or in one entry of a definitions file; and in the whole file.
MAX_VALUES = 5000
MAX_FILE_VALUES = 2_000_000
#: Compiling a longer one would hold the hub.
MAX_PATTERN = 4096

_CHUNK = 16 * 1024
_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


class BoundedReader:
    """Reads JSON, and counts its values before a parser has spent time and memory on them."""

    def __init__(self, stream: IO[bytes], pause: Pause, max_values: int) -> None:
        self._stream = stream
        self._pause = pause
        self._max_values = max_values
        self._values = 0
        self._in_text = False
        self._backslash = b""
        self.size = 0

    def read(self, size: int = _CHUNK) -> bytes:
        self._pause()
        data = self._stream.read(size)
        self.size += len(data)
        unescaped = (self._backslash + data).replace(b"\\\\", b"..").replace(b'\\"', b"..")
        self._backslash = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.split(b'"')
        structure = b"".join(parts[self._in_text :: 2])
        self._in_text ^= len(parts) % 2 == 0
        self._values += sum(map(structure.count, b",[{"))
        if self._values > self._max_values:
            raise bad_request(f"the body holds more than {self._max_values} values")
        return data


class _UTF8Reader(BoundedReader):
    def read(self, size: int = _CHUNK) -> bytes:
        data = super().read(size)
        if b"\0" in data:  # which the parser would take for the end
            raise ValueError("it has a zero byte; send it in UTF-8")
        return data.removeprefix(codecs.BOM_UTF8) if self.size == len(data) else data


def read_body(stream: IO[bytes], pause: Pause) -> Body:
    """No body at all stands for an empty object. The parser is in C, and pauses as it reads."""
    source: Any = _UTF8Reader(stream, pause, MAX_VALUES)
    try:
        fields = rapidjson.load(source, number_mode=rapidjson.NM_NONE, chunk_size=_CHUNK)
    except (ValueError, RecursionError) as error:
        if source.size:
            raise bad_request(f"not_json: {error}") from None
        fields = {}
    if not isinstance(fields, dict):
        raise bad_request("not_json: the body must be a JSON object")
    check_size(fields | {"payload": None}, "the body")  # the one field that may be large
    return Body(fields)


def check_size(value: Any, name: str) -> None:
    """Refuse what is too large to be worked through without a pause."""
    level = [value]
    values = characters = 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, (dict, list)):
                values += len(item)
                if values > MAX_VALUES:
                    raise bad_request(f"{name} holds more than {MAX_VALUES} values")
                inner += [*item, *item.values()] if isinstance(item, dict) else item
        if characters > MAX_BODY:
            raise bad_request(f"{name} holds more than {MAX_BODY} characters")
        if not (level := inner):
            return
    raise bad_request(f"{name} is nested more than {MAX_DEPTH} deep")


def check_patterns(entry: dict[str, Any]) -> None:
    for name in ("pattern", "configure", "write", "read"):
        check_pattern(entry.get(name), name)


def check_pattern(value: object, name: str) -> None:
    if isinstance(value, str) and len(value) > MAX_PATTERN:
        raise bad_request(f"{name} has more than {MAX_PATTERN} characters")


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
