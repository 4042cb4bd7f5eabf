"""A real Celery worker runs on our broker, with nothing changed but the URL."""

import subprocess
import sys

import pytest

from tests.support.processes import ProcessGroup

pytestmark = [pytest.mark.interop, pytest.mark.parametrize("kind", ["memory"])]

TASKS = """
import celery

app = celery.Celery("tasks", broker={url!r}, backend="rpc://")
app.conf.worker_prefetch_multiplier = 2

@app.task
def add(a, b):
    return a + b
"""

# The countdown tasks stay unacked all along, and would fill a prefetch that could not grow.
CALLER = """
from tasks import add

print(add.delay(1, 2).get(timeout=60))
for _ in range(10):
    add.apply_async((0, 0), countdown=3600)
results = [add.apply_async((n, n), countdown=0.1) for n in range(5)]
print([result.get(timeout=30) for result in results])
"""


def test_a_worker_runs_tasks_and_answers_a_ping(url, tmp_path):
    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=100)

    (tmp_path / "tasks.py").write_text(TASKS.format(url=url))
    celery = ["-m", "celery", "--app", "tasks"]
    log = tmp_path / "worker.log"
    worker = ["worker", "--concurrency", "1", "--hostname", "celery@test"]
    with ProcessGroup([sys.executable, *celery, *worker], log=log):
        assert python("-c", CALLER).splitlines() == ["3", "[0, 2, 4, 6, 8]"]
        ping = ["inspect", "ping", "--timeout", "30", "--destination", "celery@test"]
        assert "pong" in python(*celery, *ping)
    assert "Traceback" not in log.read_text()


SLOW_TASKS = """
import pathlib, time
import celery

app = celery.Celery("tasks", broker={url!r})
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=1)

@app.task
def slow():
    pathlib.Path("started").touch()
    time.sleep(600)

if __name__ == "__main__":
    for queue in "abcd" * 2:
        app.send_task("tasks.slow", queue=queue)
"""


def test_a_worker_on_four_queues_holds_one_task(server, tmp_path, eventually):
    (tmp_path / "tasks.py").write_text(SLOW_TASKS.format(url=server.url))
    subprocess.check_call([sys.executable, "tasks.py"], cwd=tmp_path, timeout=100)
    worker = "-m celery --app tasks worker --concurrency 1 --queues a,b,c,d"
    with ProcessGroup([sys.executable, *worker.split()], log=tmp_path / "worker.log"):
        eventually((tmp_path / "started").exists, 100)
        queues = [queue for queue in server.stats()["queues"] if len(queue["name"]) == 1]
    assert [queue["consumers"] for queue in queues] == [1] * 4
    assert sum(queue["unacked"] for queue in queues) == 1
