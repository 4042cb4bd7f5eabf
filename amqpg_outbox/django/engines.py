"""An engine for an entry of DATABASES, whose connections Django's own backend opens.

So they have all of its OPTIONS, its adapters and functions, and `connection_created`. Each keeps
the DatabaseWrapper that opened it, through which a handler's ORM then works.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from django.db import Error, OperationalError, connections

from amqpg_outbox.db import sqlite, upgrades
from amqpg_outbox.errors import SetupError

#: In the `info` of each connection of such an engine.
WRAPPER = "amqpg_outbox.django.wrapper"

_DIALECTS = {
    "sqlite3.dbapi2": "sqlite",
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "pymysql": "mysql+pymysql",
    "MySQLdb": "mysql+mysqldb",
}
_POOL = {"poolclass": sa.QueuePool, "pool_size": 0, "pool_pre_ping": True}
_TIMEOUTS = ("connect_timeout", "read_timeout")


def is_supported(wrapper: Any) -> bool:
    return wrapper.Database.__name__ in _DIALECTS


def blank_engine(wrapper: Any, **options: Any) -> sa.Engine:
    """It has the wrapper's dialect, and no address."""
    if not is_supported(wrapper):
        raise SetupError(
            f"{wrapper.display_name} is not supported; use SQLite, PostgreSQL or MySQL"
        )
    if wrapper.vendor == "postgresql":
        options["use_native_hstore"] = False
    database = "" if wrapper.alias == "default" else f" --database {wrapper.alias}"
    options["execution_options"] = {upgrades.STEP: f"run `manage.py migrate{database}`"}
    return sa.create_engine(f"{_DIALECTS[wrapper.Database.__name__]}://", **options)


def create_engine(alias: str, *, pooled: bool = False) -> sa.Engine:
    """A pool grows to what is needed at once, which a subscriber's concurrency bounds."""
    model = connections[alias]
    given = model.settings_dict["OPTIONS"]
    timeouts = {name: given[name] for name in _TIMEOUTS if name in given}

    def connect(record: Any, **timeouts: Any) -> Any:
        options = {name: value for name, value in given.items() if name != "pool"}
        options |= {name: value for name, value in timeouts.items() if value is not None}
        own = {"OPTIONS": options, "CONN_HEALTH_CHECKS": False, "AUTOCOMMIT": True}
        wrapper: Any = type(model)(model.settings_dict | own, alias)
        wrapper.inc_thread_sharing()  # the pool gives it to one worker at a time
        try:
            wrapper.connect()
            wrapper.set_autocommit(False)
        except Error as error:  # SQLAlchemy knows only the driver's
            wrapper.close()
            raise error.__cause__ or error from None
        record.info[WRAPPER] = wrapper
        return wrapper.connection

    engine: sa.Engine = blank_engine(
        model,
        creator=lambda record: engine.dialect.connect(record, **timeouts),
        hide_parameters=True,
        **(_POOL if pooled else {"poolclass": sa.NullPool}),
    )
    # It goes through the dialect, since that is where db/deadlines.py adds its time-outs.
    vars(engine.dialect)["connect"] = connect
    if model.vendor == "sqlite":
        sa.event.listen(engine, "connect", _restore_functions)
    return engine


def _restore_functions(raw: Any, record: object) -> None:
    """SQLAlchemy has just replaced Django's REGEXP and FLOOR with its own."""
    from django.db.backends.sqlite3 import _functions  # type: ignore[attr-defined]

    _functions.register(raw)


def wait_cooperatively(connection: Any, **details: object) -> None:
    """For `connection_created`. A wait inside sqlite3 would stall the handler that has the lock."""
    if connection.vendor == "sqlite" and _patiently not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _patiently)  # execute_wrapper() pops the last


def _patiently(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
    if "busy_timeout" in sql:
        return execute(sql, params, many, context)
    wrapper, results = context["connection"], []
    params = list(params) if many else params  # an iterator would not last for a second try

    def attempt() -> None:
        try:
            results.append(execute(sql, params, many, context))
        except OperationalError as error:
            raise error.__cause__ or error from None

    with wrapper.wrap_database_errors:
        sqlite.patiently(wrapper.connection, attempt)
    return results[0]
