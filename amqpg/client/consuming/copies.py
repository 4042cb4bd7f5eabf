"""The properties of a delivery's copy, which must reach its new queue and stay there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from amqpg.client.message import Message

# Left in place, CC and BCC would fan the copy out, and a record of deaths would get it dropped as
# a cycle. Each keeps one new name, so a copy of a copy is no larger.
DEATH_HEADERS = {"x-death": "x-original-death"} | {
    f"x-{which}-death-{part}": f"x-original-{which}-death-{part}"
    for which in ("first", "last")
    for part in ("exchange", "queue", "reason")
}
_RENAMED = {"CC": "x-original-cc", "BCC": "x-original-bcc"} | DEATH_HEADERS
# A quorum queue's counts are about the original.
QUORUM_COUNTS = ("x-delivery-count", "x-acquired-count")


def copy_properties(
    message: Message, headers: Mapping[str, Any] | None, drop_headers: Iterable[str]
) -> dict[str, Any]:
    """The keywords with which to publish the copy. Header values keep their exact wire types."""
    if isinstance(drop_headers, str):
        raise TypeError(f"drop_headers is a list of names, such as [{drop_headers!r}]")
    original = message.exact_properties()
    properties = {field.name: getattr(original, field.name) for field in fields(original)}
    table = original.headers or {}
    for name, new_name in _RENAMED.items():
        if name in table:
            table[new_name] = table.pop(name)
    # With these the copy would expire, or be refused for naming another user.
    for name, new_name in (
        ("expiration", "x-original-expiration"),
        ("user_id", "x-original-user-id"),
    ):
        if properties[name] is not None:
            table[new_name] = properties.pop(name)
    for name in (*QUORUM_COUNTS, *drop_headers):
        table.pop(name, None)
    table.update(headers or {})
    return properties | {"headers": table or None, "delivery_mode": 2}
