"""A real taskiq worker runs delayed tasks on our broker, as it would with RabbitMQ's plugin."""

import subprocess
import sys

import pytest

from tests.support.processes import ProcessGroup
from tests.support.waiting import eventually

pytestmark = [pytest.mark.interop, pytest.mark.parametrize("kind", ["disk"])]

TASKS = """
import time
from taskiq_aio_pika import AioPikaBroker

broker = AioPikaBroker({url!r}, delayed_message_exchange_plugin=True)

@broker.task
async def note(delay, sent):
    with open("notes", "a") as notes:
        print(delay, time.time() - sent >= delay, file=notes)
"""

CALLER = """
import asyncio, time
from tasks import broker, note

async def main():
    await broker.startup()
    await note.kiq(0, time.time())
    for delay in (3600, 1):
        await note.kicker().with_labels(delay=delay).kiq(delay, time.time())
    await broker.shutdown()

asyncio.run(main())
"""


def test_a_short_delay_does_not_wait_behind_a_long_one(server, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.py").write_text(TASKS.format(url=url))
    (notes := tmp_path / "notes").touch()
    worker = [sys.executable, "-m", "taskiq", "worker", "tasks:broker", "--workers=1"]
    with ProcessGroup(worker, log=tmp_path / "worker.log"):
        eventually(lambda: server.stats()["consumers"], 100)
        subprocess.run([sys.executable, "-c", CALLER], check=True, timeout=100)
        eventually(lambda: sorted(notes.read_text().splitlines()) == ["0 True", "1 True"])
