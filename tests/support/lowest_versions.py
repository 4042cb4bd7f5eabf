"""`pip install`, with each of amqpg's requirements held at the lowest version that setup.py allows.

It runs before anything is installed, so it needs only the standard library.
"""

import ast
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_LOWER_BOUND = re.compile(r"(?P<name>[\w.-]+)(?:\[.*\])? *>= *(?P<version>[\w.]+)[^;]*(?P<if>;.*)?")


def constraints(source):
    texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    bounds = filter(None, (_LOWER_BOUND.fullmatch(str(text)) for text in texts))
    return sorted({f"{each['name']}=={each['version']}{each['if'] or ''}" for each in bounds})


if __name__ == "__main__":
    pins = constraints((Path(__file__).parents[2] / "setup.py").read_text(encoding="utf-8"))
    if not pins:
        sys.exit("found no requirement of the form name>=version in setup.py")
    print("holding", ", ".join(pins), flush=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*pins, sep="\n", file=file, flush=True)
        pip = [sys.executable, "-I", "-m", "pip", "install", "--constraint", file.name]
        sys.exit(subprocess.call([*pip, *sys.argv[1:]]))
