"""The page as one document, and the policy under which a browser runs nothing else."""

import base64
import hashlib
from importlib.resources import files


def _read(name: str) -> str:
    return files("amqpg.broker.http").joinpath(name).read_text(encoding="utf-8")


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _read("page.css"), _read("page.js")

HTML = _read("page.html").replace("/*style*/", _STYLE).replace("/*script*/", _SCRIPT).encode()
POLICY = (
    f"default-src 'none'; style-src {_allow(_STYLE)}; script-src {_allow(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
