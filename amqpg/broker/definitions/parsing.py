"""From the bytes of a definitions file to data."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from amqpg.broker.model.pausing import Pause, no_pause
from amqpg.errors import BrokerError

#: JSON has no comments, so people write them as keys, and often the same key twice.
COMMENT = re.compile(r"^$|^[_/#$]|comment|^notes?$|^description$|^todo$", re.IGNORECASE)
_CHUNK = 16 * 1024


class _Source:
    """What the parser reads from. It is in C, and these reads are its pauses."""

    def __init__(self, text: str, pause: Pause) -> None:
        self._text = text
        self._pause = pause
        self._at = 0

    def read(self, size: int) -> str:
        self._pause()
        self._at += size
        return self._text[self._at - size : self._at]


@cache  # a class is a cycle, so it is made once
def _decoder_maker() -> Callable[[], Any]:
    import rapidjson  # only a broker that is given definitions needs it

    class Decoder(rapidjson.Decoder):
        def start_object(self) -> list[tuple[str, Any]]:
            return []

        def end_object(self, pairs: Any) -> dict[str, Any]:
            return _without_repeats(pairs)

    lenient = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    return partial(Decoder, parse_mode=lenient, number_mode=rapidjson.NM_NONE)


def parse(data: bytes, pause: Pause = no_pause) -> Any:
    """JSON in UTF-8, -16 or -32, with comments and trailing commas. Or raise BrokerError."""
    text = ""
    try:
        text = data.decode(json.detect_encoding(data))
        decode = _decoder_maker()()
        return decode(_Source(text, pause), chunk_size=_CHUNK)
    except RecursionError:
        raise BrokerError("it is not valid JSON: it is nested too deep") from None
    except ValueError as error:
        why = re.sub(
            r"Parse error at offset (\d+)", lambda at: _place(text, int(at[1])), str(error)
        )
        raise BrokerError(f"it is not valid JSON: {why}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        for key, value in pairs:
            if value != table[key] and not COMMENT.search(key):
                raise ValueError(f"the key {key!r} stands twice in one object, with two values")
    return table


def _place(text: str, offset: int) -> str:
    lines = text.encode()[:offset].decode(errors="ignore").split("\n")
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"
