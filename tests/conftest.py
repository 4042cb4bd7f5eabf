"""Patches the test process, and gives tests a broker, unique names and a faulty network."""

from gevent import monkey

monkey.patch_all()

import contextlib
import os
import signal
import uuid

import gevent
import pytest

from tests.support import databases, debian, waiting, workers
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RELEASE, RabbitMQ, version

# pytest-timeout raises in whichever greenlet is running. This carries it on to the test's.
gevent.get_hub().SYSTEM_ERROR += (pytest.fail.Exception,)

# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    workers.use_native_locks()


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "rabbitmq(since=None): an interop test on RabbitMQ, of a version such as (4, 0) or later",
    )


def pytest_sessionstart():
    """Install other Debian releases now, since that takes longer than a test may."""
    debian.root(RELEASE)
    if databases.USE_MYSQL:
        debian.root("sid")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Mark the tests that talk to RabbitMQ, and leave out those that need a later one."""
    for item in items:
        if _talks_to_rabbitmq(item):
            item.add_marker("rabbitmq")
            item.add_marker("interop")
    yield  # to -m and -k, so that the quick tests never ask for RabbitMQ's version
    too_new = [item for item in items if _needs_later_rabbitmq(item)]
    config.hook.pytest_deselected(items=too_new)
    items[:] = [item for item in items if item not in too_new]


def _talks_to_rabbitmq(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]
    return "rabbitmq" in names or item.get_closest_marker("rabbitmq")


def _needs_later_rabbitmq(item):
    marks = item.iter_markers("rabbitmq")
    return any(version() < mark.kwargs["since"] for mark in marks if "since" in mark.kwargs)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    return workers.sendable((yield))


@pytest.fixture(params=["memory", pytest.param("rabbitmq", marks=pytest.mark.interop)])
def kind(request):
    """Which broker `url` names: "memory", "disk" or "rabbitmq". Parametrize it to choose."""
    return request.param


@pytest.fixture
def server(kind, request):
    """The broker behind `url`: a new `Broker`, or this process's `RabbitMQ`.

    Either has raise_alarm(), clear_alarm() and close_connections().
    """
    if kind == "rabbitmq":
        yield request.getfixturevalue("rabbitmq")
        return
    from amqpg.broker import Broker

    if kind == "disk":
        broker = Broker(request.getfixturevalue("tmp_path") / "broker", port=0)
    else:
        broker = Broker.in_memory(port=0)
    with broker:
        yield broker


@pytest.fixture
def url(kind, request):
    """The URL of a broker. RabbitMQ outlives the test, so take names from `name`."""
    running = os.environ.get("AMQPG_TEST_RABBITMQ")
    # A test that takes `server` may disturb it, so it never gets a broker that others share.
    if kind == "rabbitmq" and running and "server" not in request.fixturenames:
        return running
    return request.getfixturevalue("server").url


@pytest.fixture
def rabbitmq_version(kind):
    """The version of the RabbitMQ behind `url`, such as (4, 0).

    For our own broker it is (), which is false, and below every version.
    """
    return version() if kind == "rabbitmq" else ()


@pytest.fixture
def alarm(server):
    """`with alarm():` blocks publishers on the broker behind `url`."""

    @contextlib.contextmanager
    def alarm():
        server.raise_alarm()
        try:
            yield
        finally:
            server.clear_alarm()

    return alarm


@pytest.fixture(scope="session")
def default_rabbitmq():
    with RabbitMQ() as node:
        yield node


@pytest.fixture(scope="session")
def rabbitmq(default_rabbitmq):
    """A RabbitMQ that only this process uses. A folder may override it with its own."""
    return default_rabbitmq


@pytest.fixture
def name():
    """`name("jobs")` or `name()` is a queue or exchange name that nothing else has."""
    return lambda label="test": f"{label}-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def proxy(url):
    """A `Proxy` before `url`."""
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def eventually():
    return waiting.eventually
