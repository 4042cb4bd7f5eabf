"""Importing amqpg, and making a connection and a channel, leaves the process as it was."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, logging, os, signal, sys

def process_state():
    return {
        "threads": sorted(sys._current_frames()),
        "descriptors": sorted(os.listdir("/dev/fd")),
        "signals": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        "logging": [repr(logging.root.handlers), logging.root.level],
    }

before = process_state()
import amqpg, amqpg.gunicorn
amqpg.Connection("amqp://127.0.0.1:1").channel()
amqpg.Connection("amqps://127.0.0.1:1", tls=amqpg.TLS(ca="not-read-yet.pem")).channel()
after = process_state()

from gevent import monkey
from gevent._hub_local import get_hub_if_exists
print(json.dumps({
    "before": before,
    "after": after,
    "modules": list(sys.modules),
    "patched": monkey.is_anything_patched(),
    "hub": get_hub_if_exists() is not None,
}))
monkey.patch_all()
"""


@pytest.fixture(scope="module")
def ran():
    # A propagator that is named and not installed must trouble only programs that trace.
    env = os.environ | {"OTEL_PROPAGATORS": "not-installed"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PROGRAM], capture_output=True, text=True, env=env
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def report(ran):
    return json.loads(ran.stdout)


def test_it_patches_nothing(report):
    assert not report["patched"]


def test_it_starts_no_thread_or_hub_and_takes_no_descriptor_signal_or_log_handler(report):
    assert report["after"] == report["before"]
    assert not report["hub"]


@pytest.mark.parametrize(
    "module",
    ["ssl", "amqpg.broker", "amqpg_outbox", "sqlalchemy", "gunicorn", "opentelemetry.sdk"],
)
def test_it_does_not_load(report, module):
    assert "amqpg.client" in report["modules"]
    assert module not in report["modules"]


def test_patching_afterwards_gives_no_warning(ran):
    assert ran.stderr == ""
