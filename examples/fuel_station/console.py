"""Turns methods into console commands. A docstring is the help, and `int` converts a word."""

import contextlib
import inspect
import select
import sys

from names import Refused


def run(*commands):
    """Obey lines from standard input until it ends, or Ctrl-C."""
    sys.stdout.reconfigure(line_buffering=True)
    by_name = {command.__name__: command for command in commands}
    usage = "\n".join(f"  {command.__doc__}" for command in commands)
    print(usage)
    with contextlib.suppress(KeyboardInterrupt):
        for line in _lines():
            if line.strip():
                name, *words = line.split()
                print(obey(by_name[name], *words) if name in by_name else usage)


def obey(command, *words):
    signature = inspect.signature(command)
    try:
        arguments = {
            name: int(word) if signature.parameters[name].annotation is int else word
            for name, word in signature.bind(*words).arguments.items()
        }
    except (TypeError, ValueError):
        return f"usage: {command.__doc__}"
    try:
        return command(**arguments) or "done"
    except Refused as refusal:
        return f"refused: {refusal}"


def _lines():
    # input() would stop every greenlet, the broker's too. The patched select lets them run.
    while select.select([sys.stdin], [], []) and (line := sys.stdin.buffer.raw.readline()):
        yield line.decode(errors="replace")
