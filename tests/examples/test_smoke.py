"""The smoke test over TLS, and on brokers that it must find fault with."""

import pytest
import trustme

from amqpg.broker import Broker, BrokerTLS, Permissions, User
from tests.examples.test_short_examples import SMOKE_CHECKS
from tests.support.processes import reserved_port
from tests.support.rabbitmq import RabbitMQ


@pytest.fixture
def pems(tmp_path):
    """A CA, and a certificate and key that are good for localhost but not for 127.0.0.1."""
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    paths = [tmp_path / name for name in ("ca.pem", "server.pem", "server.key")]
    blobs = [authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem]
    for blob, path in zip(blobs, paths, strict=True):
        blob.write_to_path(path)
    return paths


@pytest.fixture
def tls_port(kind, pems):
    if kind == "rabbitmq":
        broker = RabbitMQ(tls=pems)
    else:
        broker = Broker.in_memory(port=None, tls=BrokerTLS(*pems[1:], port=0))
    with broker:
        yield broker.tls_port


def failures(checkout, url):
    program = checkout.start("smoke.py", url=url)
    lines = program.finish(code=1)
    assert "hunter2" not in program.output + program.errors
    return [line for line in lines if line.startswith("FAIL")]


def test_it_works_over_tls_and_checks_the_certificate(checkout, tls_port, pems):
    lines = checkout.run("smoke.py", url=f"amqps://localhost:{tls_port}/?cacertfile={pems[0]}")
    assert lines == [f"ok   {check}" for check in SMOKE_CHECKS]
    [failure] = failures(checkout, f"amqps://localhost:{tls_port}/")
    assert failure.startswith("FAIL handshake: TLSError")


def test_a_broker_that_is_down_fails_the_handshake(checkout):
    with reserved_port() as port:
        [failure] = failures(checkout, f"amqp://app:hunter2@127.0.0.1:{port}/")
    assert failure.startswith("FAIL handshake: ConnectError")


def test_a_missing_permission_is_named(checkout):
    user = User("app", "hunter2", permissions={"/": Permissions(configure=".*", read=".*")})
    with Broker.in_memory(port=0, users=[user]) as broker:
        [failure] = failures(checkout, f"amqp://app:hunter2@127.0.0.1:{broker.port}/")
        assert failure.startswith("FAIL topology: AccessRefused")
        assert broker.stats()["queues"] == []


def test_a_broker_that_drops_messages_fails_and_is_still_tidied(checkout):
    with Broker.in_memory(port=0, max_queue_length=15) as broker:
        [failure] = failures(checkout, broker.url)
        assert failure.startswith("FAIL get: AssertionError: expected ['0', '1', ")
        assert broker.stats()["queues"] == []
