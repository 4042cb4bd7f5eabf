"""The page, as one document under a policy that lets a browser run nothing else.

The status port and the management port serve the same page, in two modes. The scripts are joined in
this order and share one scope; each opens with a line on its job.
"""

import base64
import hashlib
from importlib.resources import files
from typing import Literal

_STYLES = ("theme", "layout", "charts", "tables", "forms")
_SCRIPTS = (
    *("text", "elements", "requests", "address", "figures", "charts", "table", "dialogs"),
    *("actions", "policies", "users", "lists", "overview", "messages", "queue", "main"),
)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = "\n".join(_read(f"{name}.css") for name in _STYLES)
_SCRIPT = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
_HTML = _read("index.html").replace("/*style*/", _STYLE).replace("/*script*/", _SCRIPT)

POLICY = (
    f"default-src 'none'; style-src {_allow(_STYLE)}; script-src {_allow(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def html(mode: Literal["status", "console"]) -> bytes:
    return _HTML.replace("/*mode*/", mode).encode()
