"""The flags that describe a broker. Each is also an environment variable."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from amqpg.broker import BrokerError, BrokerTLS, Settings, User

F = TypeVar("F", bound=Callable[..., Any])

# Not plain AMQPG_: Kubernetes sets AMQPG_PORT to a URL beside any service called amqpg.
PREFIX = "AMQPG_SERVE_"
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}


def option(flag: str, *name: str, **details: Any) -> Callable[[F], F]:
    variable = PREFIX + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *name, envvar=variable, show_envvar=True, show_default=True, **details
    )


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for add in reversed(options):
            command = add(command)
        return command

    return apply


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+) ?([a-z]*)", str(text).lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 500MB or 2GiB")
    return int(match[1]) * _UNITS[match[2]]


def _function(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{error}; is its directory in PYTHONPATH?") from None
    if not callable(found):
        raise ValueError(f"{name!r} is not a function")
    return found


def _setting(field: dataclasses.Field[Any]) -> Callable[[F], F]:
    help, hint, default = field.metadata["help"], str(field.type), field.default
    flag = "--" + field.name.replace("_", "-")
    if hint == "bool":
        return option(flag, is_flag=True, help=help)
    kind: Callable[[str], object]
    if "bytes" in help or "bytes" in field.name:
        kind, metavar = _size, "SIZE"
        if isinstance(default, int):
            unit = next(u for u in ("MiB", "KiB", "B") if default % _UNITS[u.lower()] == 0)
            default = f"{default // _UNITS[unit.lower()]}{unit}"
    elif "float" in hint:
        kind, metavar = float, "SECONDS"
    elif "int" in hint:
        kind, metavar = int, "N"
    else:
        kind, metavar = str, field.name.upper()
    return option(flag, type=kind, metavar=metavar, default=default, help=help)


settings_options = _together(*map(_setting, dataclasses.fields(Settings)))

content_options = _together(
    option(
        "--data-dir",
        type=click.Path(file_okay=False, path_type=Path),
        default="amqpg-data",
        help="Where durable queues and their messages are kept.",
    ),
    option(
        "--definitions",
        type=FILE,
        help="A definitions.json in RabbitMQ's format: vhosts, users, policies and topology.",
    ),
    option("--vhost", "vhosts", multiple=True, metavar="NAME", help="A virtual host beside /."),
    option(
        "--user",
        metavar="NAME",
        help=f"A user with every permission, in place of guest. The password is in "
        f"{PREFIX}PASSWORD or --password-file. For more users, give --definitions.",
    ),
    option("--password-file", type=FILE, help="A file that holds the password of --user."),
)

status_options = _together(
    option("--status-port", type=PORT, metavar="N", help="Open the status page and /metrics."),
    option(
        "--status-host",
        default="127.0.0.1",
        metavar="HOST",
        help="Its address. Away from loopback it asks for a user's login.",
    ),
    option(
        "--status-name",
        "status_names",
        multiple=True,
        metavar="NAME",
        help="A DNS name by which the status page may be reached.",
    ),
)

management_options = _together(
    option("--management-port", type=PORT, metavar="N", help="Open RabbitMQ's management API."),
    option(
        "--management-host",
        default="127.0.0.1",
        metavar="HOST",
        help="Its address. Every request needs the login of a user with a management tag.",
    ),
)

hook_options = _together(
    option(
        "--authenticator",
        type=_function,
        metavar="MODULE:NAME",
        help="A function that takes a Login, and returns True to admit it.",
    ),
    option(
        "--authorizer",
        type=_function,
        metavar="MODULE:NAME",
        help="A function that takes an Access, and returns True to allow it.",
    ),
)

tls_options = _together(
    option("--tls-certificate", type=FILE, help="A PEM certificate. It opens the TLS port."),
    option("--tls-key", type=FILE, help="Its key, unless the certificate's file holds it."),
    option(
        "--tls-key-password-file",
        type=FILE,
        help=f"A file that holds the key's password. Or set {PREFIX}TLS_KEY_PASSWORD.",
    ),
    option("--tls-port", type=PORT, metavar="N", default=5671, help="Port for AMQP over TLS."),
    option("--tls-only", is_flag=True, help="Open no plain port."),
    option("--tls-client-ca", type=FILE, help="Require client certificates that this CA signed."),
    option("--tls-optional-client-certificate", is_flag=True, help="Admit clients with none, too."),
    option(
        "--tls-login-by-certificate",
        is_flag=True,
        help="Let a client log in as its certificate's common name.",
    ),
)


def _secret(file: Path | None, variable: str) -> str | None:
    """Secrets have no flag, since every user of a machine can read a command line."""
    if file is None:
        return os.environ.get(PREFIX + variable)
    return file.read_text(encoding="utf-8-sig", errors="surrogateescape").rstrip("\n")


def take_users(flags: dict[str, Any]) -> list[User] | None:
    name, password = flags.pop("user"), _secret(flags.pop("password_file"), "PASSWORD")
    if name is None and password is not None:
        raise click.UsageError("a password was given without --user")
    if name is not None and not password:
        raise click.UsageError(f"--user needs a password, in {PREFIX}PASSWORD or --password-file")
    return None if name is None else [User(name, password, tags=("administrator",))]


def take_tls(flags: dict[str, Any]) -> BrokerTLS | None:
    tls = {name: flags.pop(name) for name in list(flags) if name.startswith("tls_")}
    if tls["tls_certificate"] is None:
        for name in filter(was_given, tls):
            raise click.UsageError(f"--{name.replace('_', '-')} needs --tls-certificate")
        return None
    if tls["tls_only"]:
        flags["port"] = None
    return BrokerTLS(
        tls["tls_certificate"],
        tls["tls_key"],
        key_password=_secret(tls["tls_key_password_file"], "TLS_KEY_PASSWORD"),
        port=tls["tls_port"],
        client_ca=tls["tls_client_ca"],
        require_client_certificate=not tls["tls_optional_client_certificate"],
        login_by_certificate=tls["tls_login_by_certificate"],
    )


def check_settings(flags: dict[str, Any]) -> None:
    try:
        Settings(**{field.name: flags[field.name] for field in dataclasses.fields(Settings)})
    except BrokerError as error:
        raise click.UsageError("--" + str(error).replace("_", "-")) from None


def was_given(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT
