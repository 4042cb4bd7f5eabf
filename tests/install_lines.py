"""Follows the README and the gunicorn page as a new user would: `python -m tests.install_lines`.

Each starts from a copy of the source and an empty environment. Their commands are taken from the
pages. Neither compiles the hot modules, which tox does, and tests.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from tests.support.processes import ProcessGroup, is_listening, reserved_port
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent
NOT_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.so")


def first_block(page, language, holding):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)
    return next(block for block in blocks if holding in block)


def shell(commands, directory, **variables):
    print(f"$ {commands.strip()}", flush=True)
    env = os.environ | variables
    subprocess.run(["bash", "-ec", commands], cwd=directory, env=env, check=True, timeout=900)


def follow_the_readme(clone):
    """On a machine with no C compiler, where it says that the install works too."""
    shell(first_block("README.md", "sh", "pip install"), clone, CC="false")
    shell(".venv/bin/amqpg --version | grep pure && .venv/bin/amqpg-outbox --help >help.txt", clone)


def follow_the_gunicorn_page(clone):
    install, *serve = first_block("docs/gunicorn.md", "sh", "pip install").splitlines()
    subprocess.run([sys.executable, "-m", "venv", clone / ".venv"], check=True)
    path = f"{clone}/.venv/bin:{os.environ['PATH']}"
    shell(install, clone, PATH=path, AMQPG_PURE="1")

    # Away from the source, only what was installed can be imported.
    work = clone.with_name("work")
    work.mkdir()
    shell(f"python {clone}/examples/quickstart.py", work, PATH=path)
    (work / "app.py").write_text(first_block("docs/gunicorn.md", "python", "# app.py"))
    log = work / "output.log"
    with reserved_port() as amqp, reserved_port() as http:
        # The page's own ports may be in use on this machine.
        commands, found = re.subn(
            r"amqp://localhost\b", f"amqp://localhost:{amqp}", "\n".join(serve)
        )
        assert found
        ports = {"AMQPG_SERVE_PORT": str(amqp), "GUNICORN_CMD_ARGS": f"--bind 127.0.0.1:{http}"}
        env = os.environ | ports | {"PATH": path, "HOME": str(work)}
        with ProcessGroup(["bash", "-ec", commands], log=log, env=env) as servers:
            try:
                eventually(lambda: is_listening(http) or not servers.is_running, 60)
                eventually(lambda: not servers.is_running or order(http), 60, interval=0.5)
                assert servers.is_running
                eventually(lambda: "email for {'order': 7}" in log.read_text())
            finally:
                print(log.read_text(), flush=True)


def order(port):
    """False while the application has no queue yet."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}/orders/7", method="POST")
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status == 202
    except OSError:
        return False


if __name__ == "__main__":
    for follow in (follow_the_readme, follow_the_gunicorn_page):
        with tempfile.TemporaryDirectory() as scratch:
            follow(shutil.copytree(ROOT, Path(scratch, "clone"), ignore=NOT_SOURCE))
