"""Payloads to JSON, and back to the type that a handler names.

msgspec converts the standard library's types, and is loaded once a payload needs it. A pydantic
model is known by its methods and converts itself, so any version will do, and none is imported.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal
from typing import Any, NoReturn

from amqpg_outbox.errors import InvalidEvent

Decoder = Callable[[bytes], Any]

# What pydantic writes in place of a secret, and how such a field shows.
_MASK, _SECRET = "*" * 10, re.compile(r"Secret\w*\(b?'\*{10}'\)")


def encode(payload: object, max_bytes: int) -> str:
    try:
        try:
            text = _encoder.encode(payload)
        except TypeError as error:
            if "keys must be" not in str(error):  # the one place where json has no hook
                raise
            text = _encoder.encode(_to_plain(payload))
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidEvent(f"payload is not JSON: {error}") from None
    if _MASK in text and _SECRET.search(repr(payload)):
        raise InvalidEvent("a secret in the payload would arrive as asterisks; make it a str")
    if size > max_bytes:
        raise InvalidEvent(
            f"payload is {size} bytes of JSON, and the limit is {max_bytes}; "
            "send a reference to the data, or raise max_payload_bytes"
        )
    return text


def decode_plain(body: bytes) -> Any:
    """msgspec is several times quicker. json takes more: other encodings, and lone surrogates."""
    import msgspec

    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        return _decoder.decode(body.decode(json.detect_encoding(body), "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise InvalidEvent(f"the body is not JSON: {error}") from None


def decoder_for(kind: Any) -> Decoder:
    """It raises `InvalidEvent`, which names the field. A type that JSON cannot fill is refused."""
    if kind in (Any, object):
        return decode_plain
    if kind is bytes:
        return bytes
    import msgspec

    if validator := getattr(kind, "__pydantic_validator__", None):
        parse = getattr(kind, "model_validate_json", validator.validate_json)
    else:
        parse = msgspec.json.Decoder(kind, dec_hook=_from_plain).decode

    def decode(body: bytes) -> Any:
        try:
            return parse(_as_utf8(body))
        except Exception as error:  # validators raise what they like
            name = kind.__name__ if isinstance(kind, type) else kind
            reason = " ".join(str(error).split())
            raise InvalidEvent(f"the payload does not fit {name}: {reason}") from None

    return decode


def _as_utf8(body: bytes) -> bytes:
    """Other publishers may send a byte order mark, or UTF-16."""
    encoding = json.detect_encoding(body)
    return body if encoding == "utf-8" else body.decode(encoding).encode()


def _convert(value: object) -> Any:
    """In plain data, nothing would tell these from a list or a text. A typed field may be one."""
    if isinstance(value, set | frozenset | bytes | bytearray | memoryview):
        raise TypeError(f"a {type(value).__name__} can only be a field of a dataclass or a model")
    return _to_plain(value)


def _to_plain(value: Any, model: Any = None) -> Any:
    """`model` is the pydantic 1 model that the value is part of."""
    import msgspec

    if hasattr(value, "__pydantic_serializer__") and not isinstance(value, type):
        return _convert_other(value, model)  # msgspec would take pydantic's dataclass for its own
    return msgspec.to_builtins(value, enc_hook=functools.partial(_convert_other, model=model))


def _convert_other(value: Any, model: Any) -> Any:
    if not isinstance(value, type):
        if serializer := getattr(value, "__pydantic_serializer__", None):
            return serializer.to_python(value, mode="json", by_alias=True, round_trip=True)
        if hasattr(value, "parse_obj"):  # pydantic 1, whose json() makes a float of a Decimal
            fields = value.dict(by_alias=True)
            return _to_plain(fields.get("__root__", fields), value)
    # msgspec knows these types, but not their subclasses.
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, str | Decimal):
        return str.__str__(value) if isinstance(value, str) else Decimal.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if model is not None:
        return model.__json_encoder__(value)
    raise TypeError(f"there is no JSON for a {type(value).__name__}")


def _from_plain(kind: Any, value: object) -> Any:
    if hasattr(kind, "model_validate_json"):  # a strict model takes a date as text only from JSON
        return kind.model_validate_json(json.dumps(value))
    if hasattr(kind, "parse_obj"):
        return kind.parse_obj(value)
    raise TypeError(f"JSON cannot be decoded to {kind!r}")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)
_encoder = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert
)
