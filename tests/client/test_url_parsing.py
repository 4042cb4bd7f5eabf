"""What a broker URL means, and what a bad one is told."""

import traceback
from urllib.parse import quote, urlencode

import kombu
import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.client.url import parse_urls
from amqpg.errors import URLError


def parse_url(text):
    (address,) = parse_urls(text)
    return address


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
        ("amqp://one two", "join several brokers with"),
        ("amqp://one,,two", "empty entry"),
        ("amqp://one,", "empty entry"),
        ("amqp://one;redis://two", "URL 2 of 2: a broker URL starts with amqp://"),
        ("amqp://one/?ssl=true;amqp://two/", "TLS on for only some"),
        ("amqp://one,amqp://two?ssl_options={}", "TLS on for only some"),
        ("amqp://a..b", "no host name"),
        ("amqp://bro\nker", "control character"),
        ("amqp://broker/shop/", "%2F"),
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
        ("amqp://broker?stack_timeout=0", "seconds above 0"),
        ("amqp://broker?stack_timeout=nan", "seconds above 0"),
        ("amqp://broker?heartbeat=1&heartbeat_interval=2", "heartbeat_interval disagree"),
        ("amqp://broker?client_properties=5", "Python dict"),
        ("amqp://broker?client_properties=" + "[" * 9000, "Python dict"),
        ("amqp://broker?client_properties=" + "1" * 40_000, "longer than 32000"),
        # Each of these would have less protection than it asks for, if it were let through.
        ("pyamqp://broker?cafile=ca.pem", "use amqps://"),
        ("amqp://broker?no_verify_ssl=0", "use amqps://"),
        ("amqp://broker?ssl=yes", "true or false"),
        ("amqp://broker?ssl=0&ssl_options={}", "ssl and ssl_options disagree"),
        ("amqp://broker?ssl_cert_reqs=required", "unknown parameter"),
        ("amqps://broker?ssl=false", "amqps:// and ssl disagree"),
        ("amqps://broker?ssl_options=None", "amqps:// and ssl_options disagree"),
        ("amqps://broker?no_verify_ssl=", "true or false"),
        ("amqps://broker?no_verify_ssl=1&verify=verify_peer", "disagree"),
        ("amqps://broker?cafile=a.pem&cacertfile=b.pem", "disagree"),
        ("amqps://broker?cafile=", "is empty"),
        ("amqps://broker?cadata=", "is empty"),
        ("amqps://broker?cadata=!!", "base64"),
        ("amqps://broker?ssl_options={'ciphers':'HIGH'}", "SSLContext"),
        ("amqps://broker?ssl_options={'ca_certs':''}", "not empty"),
        ("amqps://broker?ssl_options={'server_hostname':False}", "must be text"),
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
        ("amqps://broker?ssl_options={'password':'zebra&quilt'}", "Python dict"),
        ("amqps://broker?ssl_options={'password':zebra}", "Python dict"),
        ("amqps://broker?ssl_options={'zebra':'quilt'}", "can hold only"),
        ("amqp://app:zebra@one/ amqp://app:quilt@two/", "percent-encoding"),
    ],
)
def test_an_error_shows_none_of_the_password(text, advice):
    with pytest.raises(URLError) as caught:
        parse_url(text)
    shown = "".join(traceback.format_exception(caught.value))
    assert advice in shown
    assert not [piece for piece in ("zebra", "quilt", "4711") if piece in shown]
    assert caught.value.__context__ is None


def test_an_error_in_a_joined_url_shows_no_password_of_any():
    with pytest.raises(URLError, match="URL 2 of 2") as caught:
        parse_urls("amqp://app:zebra@one;amqp://app:quilt/x@two")
    shown = repr(caught.value) + repr(caught.value.__context__)
    assert "zebra" not in shown
    assert "quilt" not in shown


@pytest.mark.parametrize(
    "text",
    [
        "amqp://guest@broker//",
        "pyamqp://app:pw@broker:5000//",
        "pyamqp://app:pw@broker/shop",
        "amqp://app:pw@broker//shop",
        "amqp://app:pw@broker//?heartbeat=5",
        "pyamqp://app:pw@broker//?ssl=1",
        "amqps://app:pw@broker//",
        "amqp://a:1@one//;pyamqp://b:2@two:5000/shop",
    ],
)
def test_a_celery_url_means_what_it_does_to_kombu(text):
    theirs = kombu.Connection(text)
    addresses = parse_urls(text)
    assert len(addresses) == (len(theirs.alt) or 1)
    for at in addresses:
        secure = bool(theirs.transport.client.ssl)
        info = theirs.info()
        keys = ("userid", "password", "hostname", "port", "virtual_host")
        assert (at.username, at.password, at.host, at.port, at.vhost) == tuple(map(info.get, keys))
        assert at.secure == secure
        theirs.maybe_switch_next()


@pytest.mark.parametrize(
    "text",
    [
        "amqp://app:pw@one/shop;amqp://app:pw@two:5000/shop",
        "amqp://app:pw@one/shop,amqp://app:pw@two:5000/shop",
        "amqp://app:pw@one/shop?heartbeat=5 ,\n PYAMQP://app:pw@two:5000/shop;\n",
        "amqp://app:pw@one,two:5000/shop",
        "amqp://app:pw@one:5672; two:5000/shop",
    ],
)
def test_brokers_are_joined_by_a_semicolon_or_a_comma(text):
    assert [(at.username, at.password, str(at), at.vhost) for at in parse_urls(text)] == [
        ("app", "pw", "one:5672", "shop"),
        ("app", "pw", "two:5000", "shop"),
    ]


def test_a_password_or_a_vhost_keeps_its_commas_and_semicolons():
    first, second = parse_urls("amqp://app:a,b;c@one/d,e;amqp://app:;amqp@two/f;g")
    assert (first.password, first.host, first.vhost) == ("a,b;c", "one", "d,e")
    assert (second.password, second.host, second.vhost) == (";amqp", "two", "f;g")


def test_hosts_share_their_urls_tls_and_joined_urls_each_have_their_own():
    one, two, three = parse_urls("amqps://one,[::1]?cafile=ca.pem;amqps://three?no_verify_ssl=1")
    assert (one.secure, two.secure, two.port) == (True, True, 5671)
    assert one.tls == two.tls == {"ca": "ca.pem"}
    assert three.tls == {"verify": False}


def test_every_parameter_of_pikas_is_taken():
    query = {
        "blocked_connection_timeout": 300,
        "channel_max": 9,
        "client_properties": {"connection_name": "my shop", "other": 1},
        "connection_attempts": 3,
        "frame_max": 8192,
        "heartbeat": 600,
        "locale": "en_US",
        "max_inbound_message_body_size": 10**6,
        "retry_delay": 0.5,
        "socket_timeout": 0.25,
        "ssl_options": None,
        "stack_timeout": 7.5,
        "tcp_options": {"TCP_KEEPIDLE": 60},
    }
    text = f"amqp://broker/%2F?{urlencode(query)}"
    at, theirs = parse_url(text), pika.URLParameters(text)
    assert (at.heartbeat, at.channel_max, at.frame_max, at.secure) == (600, 9, 8192, False)
    assert at.connect_timeout == theirs.stack_timeout
    assert at.name == theirs.client_properties["connection_name"]


@pytest.mark.parametrize("scheme", ["amqp", "amqps"])
def test_pikas_ssl_options_turn_tls_on_and_never_verification_off(scheme):
    options = {
        "ca_certs": "my ca.pem",
        "certfile": "c.pem",
        "keyfile": None,
        "password": "a+b&c",
        "server_hostname": "disable",
        "cert_reqs": 0,
    }
    at = parse_url(f"{scheme}://broker?{urlencode({'ssl_options': options})}")
    assert at.secure
    assert at.tls == {
        "ca": "my ca.pem",
        "certificate": "c.pem",
        "key_password": "a+b&c",
        "server_name": "disable",
    }


def test_every_parameter_of_aio_pikas_is_taken():
    at = parse_url(
        "amqps://broker/?name=my+shop&heartbeat=5&timeout=60&auth=external&reconnect_interval=5"
        "&fail_fast=1&interleave=1&happy_eyeballs_delay=0.25&cafile=ca.pem&cacertfile=ca.pem"
        "&capath=/cas&cadata=%2B%2F8%3D&certfile=c.pem&keyfile=k.pem&no_verify_ssl=0"
    )
    assert (at.name, at.heartbeat, at.mechanisms) == ("my shop", 5, ("EXTERNAL",))
    assert at.tls == {
        "ca": "ca.pem",
        "ca_directory": "/cas",
        "ca_data": b"\xfb\xff",
        "certificate": "c.pem",
        "key": "k.pem",
        "verify": True,
    }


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
@given(st.text("ab1:/?#@%[]&=.,; ", max_size=12))
def test_an_unescaped_password_never_changes_the_broker(password):
    try:
        at = parse_url(f"amqp://app:{password}@broker/shop")
    except URLError:
        return
    assert (at.username, at.host, at.port, at.vhost) == ("app", "broker", 5672, "shop")
