"""pytest fixtures that give each test an AMQP broker of its own.

pytest imports this at every start, and before a suite can monkey-patch. That is why it
imports the broker so late.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from amqpg.pytest_plugin.broker import FixtureBroker


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "amqp_broker(**options): options for this test's broker, or in_memory=True",
    )


@pytest.fixture
def amqp_broker_options() -> dict[str, Any]:
    """Options for every test's broker, such as `definitions`. Override it in conftest.py."""
    return {}


@pytest.fixture
def amqp_broker(
    request: pytest.FixtureRequest, amqp_broker_options: dict[str, Any]
) -> Iterator[FixtureBroker]:
    """A new, empty, running broker. What is durable survives its `restart()`."""
    from amqpg.pytest_plugin.broker import FixtureBroker

    # A thread of its own lets it serve clients that block, or that run another event loop.
    options = {"port": 0, "io_thread": True, "disk_free_limit": 0, **amqp_broker_options}
    if "amqp_management_url" in request.fixturenames:
        options.setdefault("management_port", 0)
    for marker in reversed(list(request.node.iter_markers("amqp_broker"))):
        options.update(marker.kwargs)
    with ExitStack() as stack:
        data_dir = None
        if not options.pop("in_memory", False):
            data_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="amqpg-"))
        yield stack.enter_context(FixtureBroker(data_dir, **options))


@pytest.fixture
def amqp_url(amqp_broker: FixtureBroker) -> str:
    """The URL of `amqp_broker`, for any AMQP 0-9-1 client."""
    return amqp_broker.url


@pytest.fixture
def amqp_management_url(amqp_broker: FixtureBroker) -> str:
    """Where `amqp_broker` serves RabbitMQ's management API. Asking for it opens that port."""
    return amqp_broker.management_url
