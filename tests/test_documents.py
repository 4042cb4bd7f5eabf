"""The code in the README and the broker's page runs, and links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import reserved_port

ROOT = Path(__file__).parent.parent


def run_code(page, directory):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))
    with reserved_port() as port:
        source = "\n".join(blocks).replace("port=5672", f"port={port}")
        command = [sys.executable, "-c", source]
        return subprocess.check_output(command, cwd=directory, text=True, timeout=60)


def test_the_readmes_code_sends_its_email(tmp_path):
    assert run_code("README.md", tmp_path) == "sending to reader@example.com\n"


def test_the_broker_pages_code_runs(tmp_path):
    assert re.fullmatch(r"\d+ \[\]\n", run_code("docs/broker.md", tmp_path))
    assert (tmp_path / "data").is_dir()


def test_the_exchange_pages_code_runs(tmp_path):
    assert run_code("docs/exchanges.md", tmp_path) == "b'call back' {'x-delay': -200}\n"


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [
        target for target in targets if not (ROOT / page).parent.joinpath(target).exists()
    ] == []
