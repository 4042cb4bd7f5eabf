"""Spares PostgreSQL the planning of a statement that `RoundTrips` sends again and again.

Planning is half of what a short statement costs the server. So the statement is prepared, and
sent as an EXECUTE, once psycopg would prepare one of its own.
"""

from __future__ import annotations

import re

from amqpg_outbox.db import libpq
from amqpg_outbox.db.round_trips import RoundTrips

# A plan that was made while a table was empty would go on reading all of it when it has filled up.
_BY_INDEX = "SET LOCAL enable_seqscan = off; {}; SET LOCAL enable_seqscan TO DEFAULT"


class Planned:
    """`text` has psycopg's placeholders. With `by_index`, its count of rows is lost."""

    def __init__(self, text: str, *, by_index: bool = False) -> None:
        self._text, self._key = text, libpq.Key(text)
        names = [*dict.fromkeys(filter(None, re.findall(r"%%|%\((\w+)\)s", text)))]
        numbers = {name: f"${number}" for number, name in enumerate(names, 1)}
        self._definition = (text % numbers).replace("%", "%%")
        executing = f"EXECUTE {{}}({', '.join(f'%({name})s' for name in names)})"
        self._executing = _BY_INDEX.format(executing) if by_index else executing

    def text_for(self, trips: RoundTrips) -> str:
        """What must be sent next on that connection."""
        name, is_new = libpq.count_use(trips.connection, self._key)
        if not name:
            return self._text
        text = self._executing.format(name.decode())
        if is_new:
            return f"PREPARE {name.decode()} AS {self._definition}; {text}"
        return text
