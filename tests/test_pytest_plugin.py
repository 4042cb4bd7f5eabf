"""Runs small suites as a user would. They find the plugin through its entry point."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import amqpg
from tests.support.management import API

PATCH = "from gevent import monkey; monkey.patch_all()\n"
PATCH_IN_WORKERS = """
def pytest_collection():
    from gevent import monkey

    monkey.patch_all(thread=False)
"""

CLIENTS = """
import asyncio, time
import aio_pika, amqpg, kombu, pika, pytest

@pytest.fixture(autouse=True)
def starts_clean_and_ends_with_a_message(amqp_broker):
    assert amqp_broker.stats()["queues"] == []
    yield
    assert [message.body for message in amqp_broker.wait_for_messages("q")] == [b"hi"]

def test_amqpg(amqp_url):
    with amqpg.Connection(amqp_url) as connection:
        connection.channel().declare_queue("q")
        connection.channel().publish("", "q", b"hi")

def test_pika(amqp_url):
    with pika.BlockingConnection(pika.URLParameters(amqp_url)) as connection:
        connection.channel().queue_declare("q")
        connection.channel().basic_publish("", "q", b"hi")

def test_kombu(amqp_url):
    with kombu.Connection(amqp_url) as connection:
        connection.Producer().publish("hi", routing_key="q", declare=[kombu.Queue("q")])

def test_aio_pika(amqp_url):
    async def send():
        async with await aio_pika.connect(amqp_url) as connection:
            channel = await connection.channel()
            await channel.declare_queue("q")
            await channel.default_exchange.publish(aio_pika.Message(b"hi"), "q")

    asyncio.run(send())
"""


@pytest.fixture
def suite(tmp_path):
    """Write the files, run pytest on them, and return how many tests passed."""

    def suite(*flags, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        (tmp_path / "temporary").mkdir()
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--strict-markers", *flags],
            cwd=tmp_path,
            env=env | {"TMPDIR": str(tmp_path / "temporary")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert list((tmp_path / "temporary").glob("amqpg-*")) == []
        return int(re.search(r"(\d+) passed", done.stdout)[1])

    return suite


@pytest.mark.parametrize(
    ("conftest", "flags"),
    [("", []), (PATCH, []), ("", ["-n", "2"]), (PATCH_IN_WORKERS, ["-n", "2"])],
    ids=["unpatched", "patched", "xdist", "patched-xdist"],
)
def test_each_test_gets_a_clean_broker_for_any_client(suite, conftest, flags):
    assert suite(*flags, conftest=conftest, test_clients=CLIENTS) == 4


def test_it_imports_nothing_heavy_until_it_is_used(suite):
    source = """
        import sys

        def test_unused():
            loaded = {name for name in sys.modules if name.startswith(("amqpg", "gevent"))}
            assert loaded == {"amqpg", "amqpg.errors", "amqpg.pytest_plugin", "amqpg.version"}
    """
    assert suite(test_unused=source) == 1


@pytest.mark.parametrize("patch", ["", PATCH], ids=["unpatched", "patched"])
def test_the_manuals_suite_passes(suite, patch):
    manual = (Path(__file__).parents[1] / "docs/testing.md").read_text()
    files = {}
    for name, source in re.findall(r"```python\n# (\w+)\.py\n(.*?)```", manual, re.DOTALL):
        files[name] = files.get(name, "") + source
    files["conftest"] = patch + files["conftest"]
    assert suite(**files) == manual.count("\ndef test_") > 4


@pytest.fixture
def amqp_broker_options():
    return {"vhosts": ["suite"], "definitions": {"queues": [{"name": "jobs"}]}}


@pytest.mark.amqp_broker(in_memory=True, vhosts=["marked"])
def test_a_marker_overrides_the_suites_options(amqp_broker):
    assert (amqp_broker.data_dir, amqp_broker.stats()["vhosts"]) == (None, ["marked", "/"])


def test_the_management_port_opens_for_tests_that_ask(amqp_management_url):
    assert [queue["name"] for queue in API(amqp_management_url).get("queues")] == ["jobs"]


def test_the_management_port_stays_shut_for_others(amqp_broker):
    assert amqp_broker.management_port is None


def test_a_wait_in_vain_says_what_it_found(amqp_broker, amqp_url):
    with amqpg.Connection(amqp_url) as connection:
        connection.channel().publish("", "jobs")
    with pytest.raises(AssertionError, match="'jobs' has 1 ready messages, not 2"):
        amqp_broker.wait_for_messages("jobs", 2, timeout=0.01)
    with pytest.raises(AssertionError, match=r"no queue 'job', only \['jobs'\]"):
        amqp_broker.wait_for_messages("job", timeout=0)
    with pytest.raises(AssertionError, match=r"still \[\] after 0 s"):
        amqp_broker.wait_for(list, timeout=0)
