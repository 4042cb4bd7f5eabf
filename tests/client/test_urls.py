"""What a URL says reaches the wire. pika's decoder reads what the client sent."""

import contextlib
import logging

import gevent
import pika.frame
import pytest

import amqpg
from amqpg.broker import Broker
from tests.support.processes import reserved_port


def handshake(proxy, path):
    """Connect with this path and query, and return the client's methods by name."""
    with amqpg.Connection(f"amqp://127.0.0.1:{proxy.port}{path}") as connection:
        connection.channel().declare_queue()
    sent, methods = proxy.links[0].sent[8:], {}
    while sent:
        size, frame = pika.frame.decode_frame(sent)
        sent = sent[size:]
        if isinstance(frame, pika.frame.Method):
            methods[frame.method.NAME] = frame.method
    return methods


@pytest.mark.parametrize("path", ["", "/", "//", "/%2F", "/%2f?"])
def test_each_way_to_say_the_default_vhost_opens_it(proxy, path):
    assert handshake(proxy, path)["Connection.Open"].virtual_host == "/"


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize("joined", ["{0};{1}", "{0}, {1}"])
@pytest.mark.parametrize("given_as", [str, lambda text: [text], lambda text: lambda: text])
def test_joined_urls_are_tried_in_turn(url, joined, given_as):
    with reserved_port() as port:
        urls = given_as(joined.format(f"pyamqp://127.0.0.1:{port}//", url))
        with amqpg.Connection(urls) as connection:
            assert connection.channel().declare_queue("jobs").name == "jobs"


def test_the_urls_name_is_the_connections(proxy):
    properties = handshake(proxy, "/?name=shop")["Connection.StartOk"].client_properties
    assert properties["connection_name"] == "shop"


def test_the_querys_limits_are_negotiated(proxy):
    tuned = handshake(proxy, "/?heartbeat=7&channel_max=33&frame_max=8192")["Connection.TuneOk"]
    assert (tuned.heartbeat, tuned.channel_max, tuned.frame_max) == (7, 33, 8192)


def test_zero_turns_heartbeats_off_and_leaves_the_limits_to_the_broker(proxy):
    tuned = handshake(proxy, "/?heartbeat=0&channel_max=0&frame_max=0")["Connection.TuneOk"]
    assert (tuned.heartbeat, tuned.channel_max, tuned.frame_max) == (0, 2047, 131072)


@pytest.mark.parametrize(
    ("query", "mechanism"),
    [
        ("", "PLAIN"),
        ("auth_mechanism=amqplain", "AMQPLAIN"),
        ("auth_mechanism=external&auth_mechanism=amqplain&auth_mechanism=plain", "AMQPLAIN"),
    ],
)
def test_the_first_mechanism_that_the_broker_offers_is_used(proxy, query, mechanism):
    assert handshake(proxy, f"/?{query}")["Connection.StartOk"].mechanism == mechanism


def test_a_mechanism_that_is_not_offered_is_named(url):
    with pytest.raises(amqpg.AuthenticationError, match="EXTERNAL"):
        amqpg.Connection(url + "?auth_mechanism=external").open()


@pytest.mark.parametrize("kind", ["memory"])
def test_connection_timeout_bounds_an_attempt(proxy):
    proxy.black_hole()
    connection = amqpg.Connection(proxy.url + "?connection_timeout=150", reconnect=False)
    with gevent.Timeout(30), pytest.raises(amqpg.Error, match=r"0\.15 s"):
        connection.open()


def test_an_ipv6_address_is_dialled():
    with (
        Broker.in_memory(host="::1", port=0) as broker,
        amqpg.Connection(f"amqp://[::1]:{broker.port}") as connection,
    ):
        assert connection.channel().declare_queue("jobs").name == "jobs"


def test_an_escaped_password_is_sent_decoded_and_never_shown(proxy, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"amqp://guest:zebra%2F%23%40@127.0.0.1:{proxy.port}"
    with contextlib.closing(amqpg.Connection(url)) as connection:
        with pytest.raises(amqpg.AuthenticationError) as caught:
            connection.open()
        shown = [repr(connection), repr(connection.channel()), repr(caught.value), caplog.text]
    assert b"\0guest\0zebra/#@" in proxy.sent
    assert "zebra" not in " ".join(shown)


@pytest.mark.parametrize("urls", ["amqp://app:a#b@broker", ["amqp://", "amqp://app:a/b@broker"]])
def test_a_bad_url_is_refused_when_the_connection_is_made(urls):
    with pytest.raises(amqpg.URLError, match="percent-encoding"):
        amqpg.Connection(urls)
