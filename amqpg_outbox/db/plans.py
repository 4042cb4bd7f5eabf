"""Spares PostgreSQL the planning of a statement that `RoundTrips` sends again and again.

Planning is half of what a short statement costs the server. So the statement is prepared, and
sent as an EXECUTE. psycopg keeps the list of what a connection has prepared, with ours on it, so
its `prepare_threshold` holds, and we learn when a rollback has made it drop them all.
"""

from __future__ import annotations

import re

from amqpg_outbox.db.round_trips import RoundTrips

# A plan that was made while a table was empty would go on reading all of it when it has filled up.
_BY_INDEX = "SET LOCAL enable_seqscan = off; {}; SET LOCAL enable_seqscan TO DEFAULT"


class Planned:
    """`text` has psycopg's placeholders. With `by_index`, its count of rows is lost."""

    def __init__(self, text: str, *, by_index: bool = False) -> None:
        #: psycopg knows a statement by these two.
        self.query, self.types = text, ()
        names = [*dict.fromkeys(filter(None, re.findall(r"%%|%\((\w+)\)s", text)))]
        numbers = {name: f"${number}" for number, name in enumerate(names, 1)}
        self._definition = (text % numbers).replace("%", "%%")
        executing = f"EXECUTE {{}}({', '.join(f'%({name})s' for name in names)})"
        self._executing = _BY_INDEX.format(executing) if by_index else executing

    def text_for(self, trips: RoundTrips) -> str:
        """What must be sent next on that connection."""
        prepared = trips.connection._prepared
        step, name = prepared.get(self)
        prepared.maybe_add_to_cache(self, step, name)  # if it fails, the rollback undoes this
        if not name:
            return self.query
        text = self._executing.format(name.decode())
        if step is step.SHOULD:
            return f"PREPARE {name.decode()} AS {self._definition}; {text}"
        return text
