"""amqps:// on our broker and on RabbitMQ. The servers' certificate names only `localhost`."""

import base64
import contextlib
import shutil
import ssl
import subprocess
from datetime import datetime, timedelta
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import gevent
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import amqpg
from amqpg import TLS
from amqpg.broker import Broker, BrokerTLS
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitMQ
from tests.support.scripts import Script

KEY_PASSWORD = "open & sesame"
RABBITMQ_CONFIG = """
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = EXTERNAL
ssl_cert_login_from = common_name
"""
ours_only = pytest.mark.parametrize("port", ["memory"], indirect=True)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The paths of PEM files. A bundle holds both a certificate and its key."""
    ca, other_ca = trustme.CA(), trustme.CA()
    server = ca.issue_cert("localhost")
    client = ca.issue_cert("client.test", common_name="guest")
    key = serialization.load_pem_private_key(client.private_key_pem.bytes(), None)
    past = {"not_before": datetime(2001, 1, 1), "not_after": datetime.now() - timedelta(days=2)}
    bundles = {
        "client_bundle": client,
        "expired_bundle": ca.issue_cert("localhost", **past),
        "nobody_bundle": ca.issue_cert("client.test", common_name="nobody"),
        "stranger_bundle": other_ca.issue_cert("client.test", common_name="guest"),
    }
    contents = {
        "ca": ca.cert_pem.bytes(),
        "other_ca": other_ca.cert_pem.bytes(),
        "server_cert": server.cert_chain_pems[0].bytes(),
        "server_key": server.private_key_pem.bytes(),
        "client_cert": client.cert_chain_pems[0].bytes(),
        "locked_key": key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(KEY_PASSWORD.encode()),
        ),
    } | {label: leaf.private_key_and_cert_chain_pem.bytes() for label, leaf in bundles.items()}
    directory = tmp_path_factory.mktemp("pem")
    for label, content in contents.items():
        (directory / f"{label}.pem").write_bytes(content)
    return SimpleNamespace(**{label: directory / f"{label}.pem" for label in contents})


@contextlib.contextmanager
def our_broker(*files, **options):
    with Broker.in_memory(port=0, tls=BrokerTLS(*files, port=0, **options)) as broker:
        yield broker.tls_port


@pytest.fixture(
    scope="module", params=["memory", pytest.param("rabbitmq", marks=pytest.mark.interop)]
)
def port(request, pem):
    """The TLS port of a broker that accepts a client certificate and does not require one."""
    if request.param == "memory":
        with our_broker(
            pem.server_cert,
            pem.server_key,
            client_ca=pem.ca,
            require_client_certificate=False,
            login_by_certificate=True,
        ) as port:
            yield port
        return
    files = (pem.ca, pem.server_cert, pem.server_key)
    with RabbitMQ(config=RABBITMQ_CONFIG, tls=files, plugins=["rabbitmq_auth_mechanism_ssl"]) as mq:
        yield mq.tls_port


def amqps(port, host="localhost", **query):
    return f"amqps://{host}:{port}/?{urlencode(query, quote_via=quote)}"


def round_trip(url, tls=None, body=b"hello"):
    with amqpg.Connection(url, tls=tls) as connection:
        channel = connection.channel()
        queue = channel.declare_queue()
        channel.publish("", queue.name, body)
        return channel.get(queue).body == body


def refusal(url, tls=None, error=amqpg.TLSError):
    """The text of the error on first use, which must not wait for the call's deadline."""
    with contextlib.closing(amqpg.Connection(url, tls=tls, timeout=600)) as connection:
        with gevent.Timeout(30), pytest.raises(error) as caught:
            connection.channel().declare_queue()
        return str(caught.value)


def test_a_private_ca_is_trusted_and_the_wire_is_encrypted(port, pem):
    with Proxy(amqps(port)) as proxy:
        assert round_trip(amqps(proxy.port), TLS(ca=pem.ca), b"a secret " * 200_000)
        assert len(proxy.sent) > 1_800_000
        assert b"a secret" not in proxy.sent + proxy.received


def test_by_default_the_systems_cas_are_trusted_and_no_other(port, pem, monkeypatch):
    assert "certificate verify failed" in refusal(amqps(port))
    monkeypatch.setenv("SSL_CERT_FILE", str(pem.ca))
    assert round_trip(amqps(port))
    assert "certificate verify failed" in refusal(amqps(port), TLS(ca=pem.other_ca))


@ours_only
def test_each_clients_way_to_name_a_ca_trusts_that_ca_alone(port, pem, tmp_path):
    def spellings(ca):
        directory = tmp_path / ca.stem
        directory.mkdir()
        shutil.copy(ca, directory)
        subprocess.run(["openssl", "rehash", directory], check=True)
        der = base64.b64encode(ssl.PEM_cert_to_DER_cert(ca.read_text()))
        return [
            amqps(port, cafile=ca),
            amqps(port, capath=directory),
            amqps(port, cadata=der),
            amqps(port, ssl_options={"ca_data": ca.read_text()}),
            amqps(port, ssl_options={"ca_certs": str(ca)}).replace("amqps", "amqp", 1),
            amqps(port, ssl=1, cacertfile=ca).replace("amqps", "pyamqp", 1),
        ]

    for url in spellings(pem.ca):
        assert round_trip(url)
    for url in spellings(pem.other_ca):
        assert "certificate verify failed" in refusal(url, TLS(ca=pem.ca))


@ours_only
@pytest.mark.parametrize("data", ["no certificate", "é", b"no certificate"])
def test_unusable_ca_data_is_named(port, data):
    assert "cannot load the CA data" in refusal(amqps(port), TLS(ca_data=data))


@ours_only
def test_only_a_true_no_verify_ssl_turns_verification_off(port):
    assert round_trip(amqps(port, no_verify_ssl=1))
    for no in (0, "false"):
        assert "certificate verify failed" in refusal(amqps(port, no_verify_ssl=no))


def test_the_host_name_is_checked(port, pem):
    assert "not valid for '127.0.0.1'" in refusal(amqps(port, "127.0.0.1"), TLS(ca=pem.ca))


def test_an_expired_certificate_is_refused(pem):
    with our_broker(pem.expired_bundle) as port:
        assert "expired" in refusal(amqps(port), TLS(ca=pem.ca))


def test_a_reconnect_checks_the_host_that_it_dials(port, pem, eventually):
    failures = []
    with Proxy(amqps(port)) as named, Proxy(amqps(port)) as misnamed:
        urls = [amqps(named.port), amqps(misnamed.port, "127.0.0.1")]
        misnamed.refuse()
        with amqpg.Connection(
            urls, tls=TLS(ca=pem.ca), on_attempt_failed=failures.append
        ) as connection:
            channel = connection.channel()
            channel.consume(channel.declare_queue(), print)
            misnamed.restore()
            named.refuse()
            named.cut()
            eventually(lambda: any("not valid for '127.0.0.1'" in str(e) for e in failures))
            assert not connection.is_ready
            named.restore()
            eventually(lambda: connection.is_ready)


def test_the_server_name_can_be_overridden(port, pem):
    with Proxy(amqps(port)) as proxy:
        by_address = amqps(proxy.port, "127.0.0.1")
        assert round_trip(by_address, TLS(ca=pem.ca, server_name="localhost"))
        assert b"localhost" in proxy.sent  # as SNI
    wrong = TLS(ca=pem.ca, server_name="other.test")
    assert "not valid for 'other.test'" in refusal(amqps(port), wrong)


def test_disabling_the_server_name_still_checks_the_chain(port, pem):
    url = amqps(port, "127.0.0.1", server_name_indication="disable")
    assert round_trip(url, TLS(ca=pem.ca))
    assert "certificate verify failed" in refusal(url, TLS(ca=pem.other_ca))


def test_verification_can_be_switched_off(port):
    assert round_trip(amqps(port, "127.0.0.1"), TLS(verify=False))
    assert round_trip(amqps(port, "127.0.0.1", verify="verify_none"))


def test_the_urls_parameters_override_the_options(port, pem):
    assert round_trip(amqps(port, cacertfile=pem.ca), TLS(ca=pem.other_ca))
    assert "verify failed" in refusal(amqps(port, verify="verify_peer"), TLS(verify=False))


def test_a_client_certificate_with_a_locked_key_logs_in_by_external(port, pem):
    host = "guest:wrong@localhost"
    tls = TLS(ca=pem.ca, certificate=pem.client_cert, key=pem.locked_key, key_password=KEY_PASSWORD)
    assert round_trip(amqps(port, host, auth_mechanism="external"), tls)
    assert refusal(amqps(port, host), tls, amqpg.AuthenticationError)


def test_the_url_alone_can_say_all_of_it(port, pem):
    url = amqps(
        port,
        "guest:wrong@127.0.0.1",
        cacertfile=pem.ca,
        certfile=pem.client_cert,
        keyfile=pem.locked_key,
        password=KEY_PASSWORD,
        verify="verify_peer",
        server_name_indication="localhost",
        auth_mechanism="external",
    )
    assert round_trip(url)
    assert "sesame" not in repr(amqpg.Connection(url))


def test_external_with_an_unknown_name_is_refused(port, pem):
    tls = TLS(ca=pem.ca, certificate=pem.nobody_bundle)
    assert refusal(amqps(port, auth_mechanism="external"), tls, amqpg.AuthenticationError)


def test_a_client_certificate_that_the_broker_rejects_fails_at_once(port, pem):
    # In TLS 1.3 the verdict comes after the client has finished its side of the handshake.
    text = refusal(amqps(port), TLS(ca=pem.ca, certificate=pem.stranger_bundle))
    assert "unknown ca" in text


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (lambda pem: {"ca": "missing.pem"}, "CA file 'missing.pem'"),
        (lambda pem: {"ca": pem.server_key}, "must be PEM"),
        (lambda pem: {"certificate": "missing.pem"}, "client certificate 'missing.pem'"),
        (lambda pem: {"certificate": pem.client_cert, "key": pem.server_key}, "belong together"),
        (lambda pem: {"certificate": pem.client_cert, "key": pem.locked_key}, "is encrypted"),
        (
            lambda pem: {
                "certificate": pem.client_cert,
                "key": pem.locked_key,
                "key_password": "zeb",
            },
            "password must be right",
        ),
    ],
    ids=["no CA", "not a CA", "no certificate", "wrong key", "no password", "wrong password"],
)
@ours_only
def test_an_unusable_file_is_named(port, pem, options, advice):
    tls = TLS(**options(pem))
    text = refusal(amqps(port), tls)
    assert advice in text
    assert "zeb" not in text + repr(tls)


@ours_only
def test_a_reconnect_reads_the_files_again(port, pem, tmp_path, eventually):
    cafile, failures = tmp_path / "ca.pem", []
    cafile.write_bytes(pem.ca.read_bytes())
    with (
        Proxy(amqps(port)) as proxy,
        amqpg.Connection(
            amqps(proxy.port), tls=TLS(ca=cafile), on_attempt_failed=failures.append
        ) as connection,
    ):
        channel = connection.channel()
        channel.consume(channel.declare_queue(), print)
        cafile.unlink()
        proxy.cut()
        eventually(lambda: any("CA file" in str(error) for error in failures))
        cafile.write_bytes(pem.ca.read_bytes())
        eventually(lambda: connection.is_ready)


def test_a_callers_context_is_used_and_left_as_it_was(port, pem):
    def settings():
        names = ("check_hostname", "verify_mode", "verify_flags", "options", "minimum_version")
        return [getattr(context, name) for name in names], context.cert_store_stats()

    context = ssl.create_default_context(cafile=pem.ca)
    context.load_cert_chain(pem.client_bundle)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    before = settings()
    assert round_trip(amqps(port, auth_mechanism="external"), context)
    assert round_trip(amqps(port, "127.0.0.1"), TLS(context=context, server_name="localhost"))
    assert "not valid for '127.0.0.1'" in refusal(amqps(port, "127.0.0.1"), context)
    assert settings() == before


@pytest.mark.parametrize("patch", [True, False], ids=["then patched", "never patched"])
def test_ssl_and_a_context_from_before_patching_work(port, pem, tmp_path, patch):
    source = f"""
        import ssl, gevent.monkey
        context = ssl.create_default_context(cafile={str(pem.ca)!r})
        if {patch}:
            gevent.monkey.patch_all()
        for tls in (context, amqpg.TLS(ca={str(pem.ca)!r}), amqpg.TLS(verify=False)):
            with amqpg.Connection(URL, tls=tls) as connection:
                channel = connection.channel()
                queue = channel.declare_queue()
                channel.publish("", queue.name, "secure")
                say(channel.get(queue).text)
    """
    with Script(tmp_path, source, mode="unpatched", url=amqps(port), queue="") as script:
        assert script.finish() == ["secure"] * 3


def test_amqps_to_a_plain_port_fails_at_once_and_sends_no_login(proxy):
    assert "TLS" in refusal(amqps(proxy.port, "app:zebra@localhost"), TLS(verify=False))
    assert b"zebra" not in proxy.sent


@pytest.mark.parametrize(
    ("connect", "advice"),
    [
        (lambda: amqpg.Connection("amqp://", tls=TLS()), "use amqps://"),
        (lambda: amqpg.Connection(["amqps://", "amqp://"], tls=TLS()), "use amqps://"),
        (lambda: amqpg.Connection("amqps://", tls=True), "not bool"),
        (lambda: amqpg.Connection("amqps://?keyfile=key.pem"), "certfile in the URL"),
        (lambda: amqpg.Connection("amqps://?auth_mechanism=external"), "certfile in the URL"),
        (lambda: amqpg.Connection("amqps://?verify=verify_none", tls=own()), "never modified"),
        (lambda: TLS(context=own(), ca="ca.pem"), "never modified"),
        (lambda: TLS(context=own(), server_name=False), "needs a server name"),
        (lambda: TLS(verify=None), "True or False"),
        (lambda: TLS(verify="ca.pem"), "pass ca="),
        (lambda: TLS(server_name=""), "is empty"),
        (lambda: TLS(ca=""), "is empty"),
        (lambda: TLS(key="-----BEGIN PRIVATE KEY-----"), "^TLS key is the path .* not its text$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_that_contradict_or_would_weaken_silently_are_refused(connect, advice):
    with pytest.raises(amqpg.TLSError, match=advice):
        connect()


def own():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@ours_only
def test_options_are_not_dropped_for_a_plain_url_from_a_function(port):
    assert "use amqps://" in refusal(lambda: f"amqp://127.0.0.1:{port}", TLS())
