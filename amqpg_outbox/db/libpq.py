"""Sends statements past psycopg's cursors, straight to libpq, by psycopg's undocumented names.

`raw` is a connection that `of` has returned. psycopg still waits for it, and keeps the list of what
it has prepared. So `prepare_threshold` holds, and we learn when a rollback has dropped them all.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

# Add a series once test_shortcuts.py and test_prepared.py in tests/outbox pass on it.
_KNOWN_PSYCOPG = ("3.2.", "3.3.")
# libpq's numbers for the states of a transaction, and of a result.
_IDLE, _IN_ERROR, _FATAL_ERROR = 0, 3, 7


class Key(NamedTuple):
    """What psycopg knows a statement by."""

    query: bytes | str
    types: tuple[int, ...] = ()


def is_known_psycopg(dialect: sa.Dialect) -> bool:
    """Whether we may use its undocumented names, which any new series is free to change."""
    is_psycopg = dialect.driver == "psycopg"
    return is_psycopg and sys.modules["psycopg"].__version__.startswith(_KNOWN_PSYCOPG)


def of(connection: sa.Connection) -> Any:
    """psycopg's connection. None for other drivers, and where a subclass is to see each step."""
    if not is_known_psycopg(connection.dialect):
        return None
    raw = connection.connection.dbapi_connection
    return raw if type(raw) is sys.modules["psycopg"].Connection else None


def due_begin(raw: Any) -> bytes | None:
    """The BEGIN that psycopg would send before the next statement."""
    is_due = raw.pgconn.transaction_status == _IDLE and not raw.autocommit
    return raw._get_tx_start_command() if is_due else None


def is_aborted(raw: Any) -> bool:
    return bool(raw.pgconn.transaction_status == _IN_ERROR)


def key_of(cursor: Any, text: str, values: Any) -> tuple[Key, Sequence[str | int]]:
    """For a statement that the cursor has run. Also where in `values` each parameter is."""
    query = cursor._convert_query(text, values)
    return Key(*cursor.connection._prepared.key(query)), query._order or range(len(values))


def count_use(raw: Any, key: Key) -> tuple[bytes, bool]:
    """The statement's name if it is to have one by now, and whether the caller must prepare it."""
    step, name = raw._prepared.get(key)
    raw._prepared.maybe_add_to_cache(key, step, name)  # if it fails, the rollback undoes this
    return name, step is step.SHOULD


def run_text(raw: Any, text: str, encoding: str) -> Any:
    """Run one or more statements in one round trip, and return the last one's result."""
    with raw.lock:
        raw.pgconn.send_query(text.encode(encoding))
        return _last(raw.wait(sys.modules["psycopg"].generators.execute(raw.pgconn)), encoding)


def run_if_prepared(raw: Any, key: Key, parameters: Iterable[bytes]) -> Any:
    """Return the result, or None if a cursor must run it. A BEGIN shares the round trip."""
    link, names = raw.pgconn, raw._prepared._names
    with raw.lock:
        name = names.get(key)
        if not name or raw.prepare_threshold is None or raw._pipeline is not None:
            return None
        names.move_to_end(key)
        values = list(parameters)
        if (begin := due_begin(raw)) is None:
            link.send_query_prepared(name, values)
            return _last(raw.wait(sys.modules["psycopg"].generators.execute(link)))
        link.enter_pipeline_mode()
        try:
            link.send_query_params(begin, None)
            link.send_query_prepared(name, values)
            link.pipeline_sync()
            results = raw.wait(_results_of_two(link))
            link.exit_pipeline_mode()
        except BaseException:
            link.finish()  # or the next statement would be given these results
            raise
        return _last(results)


def _results_of_two(link: Any) -> Generator[int, int, list[Any]]:
    generators = sys.modules["psycopg"].generators
    results: list[Any] = yield from generators.execute(link)
    results += yield from generators.fetch_many(link)
    yield from generators.fetch_many(link)  # the end of the pipeline
    return results


def _last(results: list[Any], encoding: str = "utf-8") -> Any:
    for result in results:
        if result.status == _FATAL_ERROR:
            raise sys.modules["psycopg"].errors.error_from_result(result, encoding)
    return results[-1]
