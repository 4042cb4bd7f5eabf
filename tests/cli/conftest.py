import contextlib
import os
import subprocess
import sys

import pytest

import amqpg


@pytest.fixture
def spawn(tmp_path):
    """`spawn("serve", ...)` starts the real command in an empty directory, with pipes."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AMQP_", "AMQPG_SERVE"))}

    def spawn(*arguments, env=None, before=(), **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*before, sys.executable, "-m", "amqpg", *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=tmp_path, env=inherited | (env or {}), **pipes | streams
        )
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    with contextlib.ExitStack() as processes:
        yield spawn


@pytest.fixture
def run(spawn):
    """Run it to its end, check the exit code, and return standard output and standard error."""

    def run(*arguments, stdin=b"", code=0, **options):
        process = spawn(*arguments, **options)
        out, err = ((stream or b"").decode() for stream in process.communicate(stdin, timeout=90))
        assert process.returncode == code, err
        assert "Traceback" not in err
        if code:
            assert err.splitlines()[-1].startswith("Error: ")
        return out, err

    return run


@pytest.fixture
def cli(run, url):
    """`run`, with AMQP_URL naming the test's broker."""
    return lambda *arguments, **options: run(*arguments, env={"AMQP_URL": url}, **options)


@pytest.fixture
def channel(url):
    with amqpg.Connection(url) as connection:
        yield connection.channel()


@pytest.fixture
def filled(channel, name):
    """`filled(3)` is the name of a new queue that holds b"0", b"1" and b"2"."""

    def filled(count=0, **options):
        queue = channel.declare_queue(name(), **options).name
        for number in range(count):
            channel.publish_nowait("", queue, str(number))
        channel.wait_for_confirms()
        return queue

    return filled


@pytest.fixture
def drain(channel):
    """`drain(queue)` is all its deliveries, unsettled."""
    return lambda queue: list(iter(lambda: channel.get(queue), None))


@pytest.fixture
def depth(channel):
    return lambda queue: channel.declare_queue(queue, passive=True).message_count
