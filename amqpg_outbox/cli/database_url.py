"""Makes an engine from the database URL that an application already has.

It may be written for a hosting platform, for an async driver, or for MySQL's own client. What it
asks of TLS is either done or refused, and never dropped. No error repeats a part of the URL that
could be the password.
"""

from __future__ import annotations

import ssl
from importlib.util import find_spec
from typing import Any

import click
import sqlalchemy as sa

from amqpg_outbox.db.clock import DIALECTS
from amqpg_outbox.db.dialects import MYSQL

_BACKENDS = {"postgres": "postgresql", "postgis": "postgresql", "mysql2": "mysql"}
_ASYNC_DRIVERS = ("asyncpg", "psycopg_async", "aiomysql", "asyncmy", "aiosqlite")
_ASYNC_OPTIONS = ("async_fallback", "prepared_statement_cache_size", "statement_cache_size")

# For each database, the drivers that stand in, and their modules. The first one installed is used.
_POSTGRESQL_DRIVERS = {"psycopg": "psycopg", "psycopg2": "psycopg2"}
_MYSQL_DRIVERS = {"pymysql": "pymysql", "mysqldb": "MySQLdb"}

_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")

# From the weakest to the strongest, by MySQL's names.
_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_MODE_SPELLINGS = {
    "disable": "disabled",
    "prefer": "preferred",
    "require": "required",
    "verify_full": "verify_identity",
}
# What each switch asks for when it is on, and when it is off.
_MYSQL_SWITCHES = {
    "ssl": ("verify_identity", "disabled"),
    "usessl": ("verify_identity", "disabled"),
    "ssldisabled": ("disabled", None),
    "sslverifycert": ("verify_ca", "required"),
    "sslverifyidentity": ("verify_identity", None),
    "sslcheckhostname": ("verify_identity", None),
}
_MYSQL_FILES = ("sslca", "sslcapath", "sslcert", "sslkey", "sslkeypassword", "sslcipher")


def create_engine(text: str) -> sa.Engine:
    url = _parse(text)
    options: dict[str, Any] = {"hide_parameters": True}
    try:
        if url.get_backend_name() == "postgresql":
            url = _with_sslmode(url)
        elif url.get_backend_name() in MYSQL:
            # At MariaDB's default level, these commands could hold up the application's inserts.
            options["isolation_level"] = "READ COMMITTED"
            if url.get_driver_name() == "pymysql":
                url, options["connect_args"] = _take_mysql_tls(url)
        return sa.create_engine(url, **options)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise click.ClickException(
            f"there is no driver for {url.drivername}:// ({error}); use postgresql+psycopg:// "
            "with the extra amqpg[postgresql], or mysql+pymysql:// with amqpg[mysql]"
        ) from None
    except (sa.exc.SQLAlchemyError, ValueError, TypeError, OSError) as error:
        raise unusable(error) from None


def unusable(error: Exception) -> click.UsageError:
    reason = " ".join(str(error).split()) or type(error).__name__
    return click.UsageError(f"the database URL cannot be used: {reason}")


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or "@" in f"{url.host}" or (url.host and "@" in f"{url.database}"):
        raise click.UsageError(
            "the database URL is not like dialect+driver://user:password@host/database; "
            "percent-encode any @ or / in the password"
        )
    backend, _, driver = url.drivername.lower().partition("+")
    backend = _BACKENDS.get(backend, backend)
    if backend not in DIALECTS:
        raise click.UsageError(f"{backend} is not supported; use SQLite, PostgreSQL or MariaDB")
    if backend == "sqlite" and (not driver or driver in _ASYNC_DRIVERS):
        driver = "pysqlite"
    elif not driver or driver in _ASYNC_DRIVERS:
        drivers = _MYSQL_DRIVERS if backend in MYSQL else _POSTGRESQL_DRIVERS
        driver = ([name for name, module in drivers.items() if find_spec(module)] or [*drivers])[0]
    return url.set(drivername=f"{backend}+{driver}").difference_update_query(_ASYNC_OPTIONS)


def _with_sslmode(url: sa.URL) -> sa.URL:
    """asyncpg calls it `ssl`. libpq refuses any other name or value that it does not know."""
    if "ssl" not in url.query:
        return url
    mode = _single(url, "ssl").lower()
    if mode in _YES:  # which some drivers take to verify, and some do not
        mode = str(url.query.get("sslmode", "verify-full"))
        if mode in ("disable", "allow", "prefer"):
            raise ValueError("its ssl and sslmode contradict each other")
    mode = "disable" if mode in _NO else mode
    if url.query.get("sslmode", mode) != mode:
        raise ValueError("its ssl and sslmode contradict each other")
    return url.difference_update_query(["ssl"]).update_query_dict({"sslmode": mode})


def _take_mysql_tls(url: sa.URL) -> tuple[sa.URL, dict[str, Any]]:
    """Turn every TLS parameter into one context. PyMySQL ignores some when it is given others."""
    names = [name for name in url.query if "ssl" in name.lower()]
    modes, files, may_check_name = [], {}, True
    for name in names:
        plain, value = name.lower().replace("-", "").replace("_", ""), _single(url, name)
        word = value.lower().replace("-", "_")
        if plain in _MYSQL_FILES:
            files[plain] = value
        elif plain in _MYSQL_SWITCHES and word in _YES + _NO:
            if mode := _MYSQL_SWITCHES[plain][word in _NO]:
                modes.append(mode)
            elif plain != "ssldisabled":
                may_check_name = False
        elif plain in ("sslmode", "ssl") and _MODE_SPELLINGS.get(word, word) in _MODES:
            modes.append(_MODE_SPELLINGS.get(word, word))
        else:
            raise ValueError(
                f"its {name} is not understood; use ssl-mode={'|'.join(_MODES).upper()}"
            )
    has_ca = "sslca" in files or "sslcapath" in files
    if "disabled" in modes and set(modes) != {"disabled"}:
        raise ValueError("it both asks for TLS and turns it off")
    if has_ca and "disabled" not in modes:  # a CA is there to be checked against
        modes.append("verify_identity" if may_check_name and not modes else "verify_ca")
    elif files and "disabled" not in modes:
        modes.append("required")
    mode = max(modes, key=_MODES.index, default="preferred")
    url = url.difference_update_query(names)
    if mode in ("disabled", "preferred"):
        return url, {"ssl_disabled": mode == "disabled"}
    return url, {"ssl": _context(mode, files, has_ca)}


def _context(mode: str, files: dict[str, str], has_ca: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    try:
        if mode == "required":
            context.verify_mode = ssl.CERT_NONE
        elif has_ca:
            context.load_verify_locations(files.get("sslca"), files.get("sslcapath"))
        else:
            context.load_default_certs()
        if certificate := files.get("sslcert") or files.get("sslkey"):
            password = files.get("sslkeypassword", "")
            context.load_cert_chain(certificate, files.get("sslkey"), password)
        if "sslcipher" in files:
            context.set_ciphers(files["sslcipher"])
    except OSError as error:
        raise ValueError(f"its ssl-ca, ssl-cert, ssl-key or ssl-cipher is wrong: {error}") from None
    return context


def _single(url: sa.URL, name: str) -> str:
    value = url.query[name]
    if not isinstance(value, str):
        raise ValueError(f"it has {name} more than once")
    return value
