"""Follows each page in an empty directory: it writes the files, and types the commands."""

import contextlib
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.outbox.conftest import on_our_broker
from tests.support.processes import ProcessGroup, is_listening, reserved_port
from tests.support.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs"
PROVIDED = ("pip install", "export ", "amqpg serve")

pytestmark = [pytest.mark.interop, pytest.mark.timeout(300), on_our_broker]


@pytest.fixture
def follow(url, tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "AMQP_URL": url,
        "DATABASE_URL": "sqlite:///shop.db",
    }

    def follow(page):
        text = (DOCS / page).read_text(encoding="utf-8").replace("8000", str(port))
        for language, block in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", text):
            if language == "python":
                with open(tmp_path / re.match(r"# (\S+)", block)[1], "a") as file:
                    file.write(block)
            else:
                for line in block.splitlines():
                    if not line.startswith(PROVIDED):
                        enter(shlex.split(line))

    def enter(words):
        if words[-1] == "&":
            log = tmp_path / f"{words[0]}.log"
            stack.enter_context(ProcessGroup(words[:-1], log=log, env=environment))
            stack.callback(lambda: print(log.read_text()))
            if str(port) in words:
                eventually(lambda: is_listening(port), 60)
        else:
            subprocess.run(words, env=environment, cwd=tmp_path, check=True)

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        yield follow


def await_rows(file, query, rows):
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as database:
        assert eventually(lambda: database.execute(query).fetchall(), 60) == rows


def test_the_tutorial_builds_the_order_service(follow, tmp_path):
    follow("outbox-tutorial.md")
    await_rows(tmp_path / "shop.db", "SELECT order_id, cents FROM invoices", [(1, 1999)])


def test_the_django_page_does(follow, tmp_path):
    follow("outbox-django.md")
    await_rows(tmp_path / "db.sqlite3", "SELECT order_id FROM shop_invoice", [(1,)])


def test_the_fastapi_page_does(follow, tmp_path):
    follow("outbox-fastapi.md")
    await_rows(tmp_path / "shop.db", "SELECT order_id FROM invoices", [(1,)])


def test_celery_runs_the_task_that_was_committed_and_no_other(follow, tmp_path):
    follow("outbox-celery.md")
    receipts = tmp_path / "receipts.txt"
    assert eventually(lambda: receipts.exists() and receipts.read_text(), 60) == "2 en\n"
