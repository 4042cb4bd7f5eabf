"""The help and the client's commands need nothing that Windows lacks.

The commands run here, with those modules and names taken away. That is not a test on Windows.
"""

import pytest

from amqpg.cli import main

SITECUSTOMIZE = """
import os, signal, sys

for module in "fcntl grp pty pwd resource syslog termios tty".split():
    sys.modules[module] = None
for name in "fork register_at_fork getuid geteuid killpg O_DIRECTORY pread pwrite".split():
    delattr(os, name)
for name in "SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm setitimer".split():
    delattr(signal, name)
"""

pytestmark = pytest.mark.parametrize("kind", ["memory"])


@pytest.fixture
def cli(run, url, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    env = {"AMQP_URL": url, "PYTHONPATH": str(tmp_path)}
    return lambda *arguments, **options: run(*arguments, env=env, **options)


def test_the_help_lists_every_command(cli):
    out, _ = cli("--help")
    listed = [line.split()[0] for line in out.partition("Commands:\n")[2].splitlines()]
    assert listed == main.list_commands(None)


def test_the_clients_commands_work(cli):
    cli("publish", "--routing-key", "here", "--declare", "hello")
    cli("move", "here", "there", "--declare")
    out, _ = cli("consume", "there", "--count", 1)
    assert "hello" in out


def test_the_broker_says_what_it_needs(cli):
    _, err = cli("serve", "--port", 0, code=1)
    assert "needs a POSIX system" in err


@pytest.mark.parametrize("command", ["purge", "list", "migrate"])
def test_the_commands_of_the_api_load(cli, command):
    assert "--api-url" in cli(command, "--help")[0]
