import socket
import ssl

import pika
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from pika.credentials import ExternalCredentials
from pika.exceptions import AMQPConnectionError

from amqpg.broker import Broker, BrokerError, BrokerTLS, User
from amqpg.errors import TLSError


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def files(authority, tmp_path):
    server = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    server.private_key_pem.write_to_path(tmp_path / "key.pem")
    locked = serialization.load_pem_private_key(server.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"sesame"),
    )
    (tmp_path / "locked.pem").write_bytes(locked)
    return tmp_path


@pytest.fixture
def tls(files):
    return lambda key="key.pem", **more: BrokerTLS(files / "cert.pem", files / key, port=0, **more)


@pytest.fixture
def round_trip(authority):
    def round_trip(broker, identity=None, body=b"a", **options):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        if identity:
            identity.configure_cert(context)
        secure = pika.SSLOptions(context, "127.0.0.1")
        where = pika.ConnectionParameters(
            "127.0.0.1", broker.tls_port, ssl_options=secure, **options
        )
        with pika.BlockingConnection(where) as connection:
            channel = connection.channel()
            queue = channel.queue_declare("", exclusive=True).method.queue
            channel.basic_publish("", queue, body)
            return channel.basic_get(queue)[2]

    return round_trip


def test_tls_runs_beside_the_plain_port(start, connect, tls, round_trip):
    broker = start(tls=tls(), io_thread=True)  # pika spins on a full TLS socket, without yielding
    body = bytes(range(256)) * 20000
    assert round_trip(broker, body=body) == body
    assert connect(broker).open().channel().declare("plain") == "plain"


def test_tls_runs_alone_with_a_locked_key(start, tls, round_trip):
    broker = start(port=None, tls=tls("locked.pem", key_password="sesame"))
    assert broker.url == f"amqps://127.0.0.1:{broker.tls_port}/%2F"
    assert round_trip(broker) == b"a"


@pytest.mark.parametrize(
    "options",
    [
        {"key": "missing.pem"},
        {"key": "ca.pem"},
        {"key": "locked.pem"},
        {"key": "locked.pem", "key_password": "wrong"},
        {"client_ca": "missing.pem"},
    ],
)
def test_a_bad_file_fails_the_start(tls, options):
    with pytest.raises(TLSError, match=r"cannot load .*\.pem"):
        Broker.in_memory(port=0, tls=tls(**options)).start()


@pytest.mark.parametrize("option", ["certificate", "key", "client_ca"])
def test_pem_text_in_place_of_a_path_is_refused_unquoted(files, option):
    with pytest.raises(TLSError, match=f"^TLS {option} is the path of a PEM file, not its text$"):
        BrokerTLS(**{"certificate": "cert.pem", option: (files / "key.pem").read_text()})


@pytest.mark.parametrize("port", [70000, -1, None])
def test_a_bad_port_is_refused(port):
    with pytest.raises(BrokerError, match="the TLS port must be from 0 to 65535"):
        BrokerTLS("cert.pem", port=port)


def test_nothing_older_than_tls_1_2_is_spoken(tls):
    assert tls().context().minimum_version == ssl.TLSVersion.TLSv1_2


def test_client_certificates_can_be_required_or_optional(start, tls, files, authority, round_trip):
    strict = start(tls=tls(client_ca=files / "ca.pem"))
    lenient = start(tls=tls(client_ca=files / "ca.pem", require_client_certificate=False))
    assert round_trip(strict, authority.issue_cert("app")) == round_trip(lenient) == b"a"
    forged = trustme.CA().issue_cert("app")
    for broker, identity in ((strict, None), (strict, forged), (lenient, forged)):
        with pytest.raises((AMQPConnectionError, OSError)):
            round_trip(broker, identity)


def test_a_certificate_logs_in_only_where_asked_for(start, tls, files, authority, round_trip):
    app, other = (authority.issue_cert("a", common_name=name) for name in ("app", "other"))
    asked = start(
        users=[User("app")], tls=tls(client_ca=files / "ca.pem", login_by_certificate=True)
    )
    unasked = start(users=[User("app")], tls=tls(client_ca=files / "ca.pem"))
    assert round_trip(asked, app, credentials=ExternalCredentials()) == b"a"
    for broker, identity in ((asked, other), (unasked, app)):
        with pytest.raises(AMQPConnectionError):
            round_trip(broker, identity, credentials=ExternalCredentials())


def test_a_new_secret_is_judged_with_the_certificate(start, tls, files, authority):
    broker = start(
        tls=tls(client_ca=files / "ca.pem"), authenticator=lambda login: bool(login.certificate)
    )
    context = ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("app").configure_cert(context)
    secure = pika.SSLOptions(context, "127.0.0.1")
    where = pika.ConnectionParameters("127.0.0.1", broker.tls_port, ssl_options=secure)
    with pika.BlockingConnection(where) as connection:
        connection.update_secret("a new token", "renewal")
        assert connection.channel().is_open


def test_a_stalled_tls_handshake_holds_up_no_one_and_is_cut_off(start, tls, round_trip):
    broker = start(tls=tls(), handshake_timeout=2)
    with socket.create_connection(("127.0.0.1", broker.tls_port), 30) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        assert round_trip(broker) == b"a"
        assert stalled.recv(1) == b""
