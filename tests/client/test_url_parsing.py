"""What a broker URL means, and what a bad one is told."""

import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.client.url import parse_url
from amqpg.errors import URLError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amqp://", ("guest", "guest", "localhost", 5672, "/")),
        ("amqps://", ("guest", "guest", "localhost", 5671, "/")),
        ("amqp://app:pw@broker:5000/shop", ("app", "pw", "broker", 5000, "shop")),
        ("amqp://a%70p:p%2F%23@br%6Fker/a%2fb", ("app", "p/#", "broker", 5672, "a/b")),
        ("amqp://broker/", ("guest", "guest", "broker", 5672, "/")),
        ("amqp://broker/%2F", ("guest", "guest", "broker", 5672, "/")),
        ("amqp://broker:/?", ("guest", "guest", "broker", 5672, "/")),
        ("amqp://:@", ("", "", "localhost", 5672, "/")),
        ("amqp://app@", ("app", "guest", "localhost", 5672, "/")),
        ("amqp://:5000", ("guest", "guest", "localhost", 5000, "/")),
        ("amqp:///Shop", ("guest", "guest", "localhost", 5672, "Shop")),
        ("amqp://[::1]", ("guest", "guest", "::1", 5672, "/")),
        ("amqp://app:pw@[::1]:5000/shop", ("app", "pw", "::1", 5000, "shop")),
        ("amqp://[fe80::1%25eth0]", ("guest", "guest", "fe80::1%eth0", 5672, "/")),
        ("amqp://a@b.test:p@:+[w@broker", ("a@b.test", "p@:+[w", "broker", 5672, "/")),
        ("amqp://my_broker.test./caf%C3%A9", ("guest", "guest", "my_broker.test.", 5672, "café")),
        (" AMQP://Broker\r\n", ("guest", "guest", "broker", 5672, "/")),
    ],
)
def test_a_url_names_the_login_the_broker_and_the_vhost(text, expected):
    at = parse_url(text)
    assert (at.username, at.password, at.host, at.port, at.vhost) == expected
    assert at.secure == text.startswith("amqps")


def test_settings_that_the_url_leaves_out_stay_open():
    at = parse_url("amqp://")
    assert (at.heartbeat, at.connect_timeout, at.channel_max, at.frame_max) == (None,) * 4
    assert at.mechanisms == ("PLAIN", "AMQPLAIN")


def test_heartbeat_is_in_seconds_and_connection_timeout_in_milliseconds():
    at = parse_url("amqp://broker?heartbeat=5&connection_timeout=2500&channel_max=9&frame_max=4096")
    assert (at.heartbeat, at.connect_timeout, at.channel_max, at.frame_max) == (5, 2.5, 9, 4096)


def test_zero_is_kept():
    at = parse_url("amqp://broker?heartbeat=0&channel_max=0&frame_max=0")
    assert (at.heartbeat, at.channel_max, at.frame_max) == (0, 0, 0)


def test_mechanisms_keep_their_order():
    at = parse_url("amqps://broker?auth_mechanism=external&auth_mechanism=PLAIN")
    assert at.mechanisms == ("EXTERNAL", "PLAIN")


def test_tls_parameters_are_read_and_password_is_the_keys():
    at = parse_url(
        "amqps://app:login@broker?cacertfile=/etc/c%2B+/ca.pem&certfile=c.pem&keyfile=k.pem"
        "&password=a%26b=&verify=verify_peer&server_name_indication=other"
        "&fail_if_no_peer_cert=true&customize_hostname_check=https"
    )
    assert at.password == "login"
    assert at.tls == {
        "ca": "/etc/c++/ca.pem",
        "certificate": "c.pem",
        "key": "k.pem",
        "key_password": "a&b=",
        "verify": True,
        "server_name": "other",
    }


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "starts with amqp://"),
        ("broker:5672", "starts with amqp://"),
        ("http://broker", "starts with amqp://"),
        (None, "not NoneType"),
        (b"amqp://", "not bytes"),
        ("amqp://broker:0", "port must be"),
        ("amqp://broker:65536", "port must be"),
        ("amqp://broker:-1", "port must be"),
        ("amqp://::1", "brackets"),
        ("amqp://[::1", "brackets"),
        ("amqp://[broker]", "no IPv6 address"),
        ("amqp://one,two", "list of URLs"),
        ("amqp://one:5672,two:5672", "list of URLs"),
        ("amqp://a..b", "no host name"),
        ("amqp://bro\nker", "control character"),
        ("amqp://broker//", "%2F"),
        ("amqp://broker/a/b", "%2F"),
        ("amqp://broker/a@b", "%40"),
        ("amqp://broker/" + "é" * 128, "255 bytes"),
        ("amqp://a%00b@broker", "NUL"),
        ("amqp://broker?heartbeat", "heartbeat must be"),
        ("amqp://broker?heartbeat=1.5", "heartbeat must be"),
        ("amqp://broker?heartbeat=65536", "heartbeat must be"),
        ("amqp://broker?heartbeat=" + "9" * 5000, "heartbeat must be"),
        ("amqp://broker?heartbeat=1&heartbeat=2", "heartbeat twice"),
        ("amqp://broker?frame_max=4095", "0 or a whole number from 4096"),
        ("amqp://broker?connection_timeout=0", "in milliseconds"),
        ("amqp://broker?auth_mechanism=digest", "plain or amqplain or external"),
        ("amqp://broker?hartbeat=5", "'hartbeat'; the known ones are heartbeat"),
        ("amqp://broker?cacertfile=ca.pem", "use amqps://"),
        ("amqps://broker?verify=false", "verify_peer or verify_none"),
        ("amqps://broker?server_name_indication=", "is empty"),
        ("amqps://broker?depth=2", "depth cannot be honoured"),
    ],
    ids=lambda value: str(value)[:45],
)
def test_a_bad_url_is_told_the_mend(text, advice):
    with pytest.raises(URLError) as caught:
        parse_url(text)
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("amqp://app:zebra#quilt@broker", "percent-encoding"),
        ("amqp://app:zebra/quilt@broker/", "percent-encoding"),
        ("amqp://app:zebra?quilt@broker", "percent-encoding"),
        ("amqp://app:4711/quilt@broker", "percent-encoding"),
        ("amqp://app:4711#quilt@broker", "percent-encoding"),
        ("amqp://app:x@zebra/quilt@broker", "percent-encoding"),
        ("amqp://app:zebra%quilt@broker", "%25"),
        ("amqp://app:zebra%FFquilt@broker", "not UTF-8"),
        ("amqp://app:zebra", "port must be"),
        ("app:zebra@broker://quilt", "starts with amqp://"),
        ("amqps://broker?password=zebra&quilt", "%26"),
        ("amqps://broker?password=zebra#quilt", "percent-encoding"),
    ],
)
def test_an_error_shows_none_of_the_password(text, advice):
    with pytest.raises(URLError) as caught:
        parse_url(text)
    shown = "".join(traceback.format_exception(caught.value))
    assert advice in shown
    assert not [piece for piece in ("zebra", "quilt", "4711") if piece in shown]
    assert caught.value.__context__ is None


def test_an_address_prints_without_its_passwords():
    at = parse_url("amqps://app:zebra@[::1]/shop?certfile=c.pem&password=quilt")
    assert str(at) == "[::1]:5671"
    assert "zebra" not in repr(at)
    assert "quilt" not in repr(at)


words = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None)
@given(words, words, words)
def test_any_login_and_vhost_survive_percent_encoding(username, password, vhost):
    user, secret, path = (quote(part, safe="") for part in (username, password, vhost))
    at = parse_url(f"amqp://{user}:{secret}@broker/{path}")
    assert (at.username, at.password, at.host, at.vhost) == (username, password, "broker", vhost)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("ab1:/?#@%[]&=. ", max_size=12))
def test_an_unescaped_password_never_changes_the_broker(password):
    try:
        at = parse_url(f"amqp://app:{password}@broker/shop")
    except URLError:
        return
    assert (at.username, at.host, at.port, at.vhost) == ("app", "broker", 5672, "shop")
