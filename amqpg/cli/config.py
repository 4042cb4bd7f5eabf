"""`--config`: a TOML file that gives any of a command's flags."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from amqpg.cli.broker_options import FILE, option


def _load(ctx: click.Context, own: click.Parameter, file: Path | None) -> None:
    """The file's values become the flags' defaults, so a flag or a variable wins over them."""
    if file is None:
        return
    flags = {f.opts[0].removeprefix("--"): f for f in ctx.command.params if f is not own}
    defaults = {}
    for key, value in _parse(file).items():
        flag = flags.get(key.replace("_", "-"))
        if flag is None:
            import difflib  # which a running broker need not hold

            close = difflib.get_close_matches(key, flags, 1)
            hint = f"did you mean {close[0]!r}?" if close else "see `amqpg serve --help`"
            raise click.UsageError(f"{file}: unknown key {key!r}; {hint}")
        try:
            given = _as_given(flag, value, file.parent)
            flag.type_cast_value(ctx, given)
        except click.BadParameter as error:
            raise click.UsageError(f"{file}: bad value for {key!r}: {error.message}") from None
        if value is not False:  # every switch is off unless it is given
            defaults[str(flag.name)] = given
    ctx.default_map = defaults


def _parse(file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{file} is not TOML in UTF-8: {error}") from None


def _as_given(flag: click.Parameter, value: Any, directory: Path) -> Any:
    """The value as the command line would have it. A path counts from the file's directory."""
    if isinstance(flag, click.Option) and flag.is_flag:
        if not isinstance(value, bool):
            raise click.BadParameter("write true or false")
        return value
    values = value if flag.multiple and isinstance(value, list) else [value]
    if any(type(each) not in (str, int, float) or "\0" in str(each) for each in values):
        raise click.BadParameter("write one number, or one text in quotes")
    is_path = isinstance(flag.type, click.Path)
    texts = [str(directory / str(each) if is_path else each) for each in values]
    return texts if flag.multiple else texts[0]


config_option = option(
    "--config",
    type=FILE,
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A TOML file that holds any of these flags, such as `port = 5672`.",
)
