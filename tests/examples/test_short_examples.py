"""Each short example, with no set-up and with AMQP_URL, and the outcome that it prints."""

import re

import pytest

import amqpg
from tests.examples.running import EXAMPLES

on_each_broker = pytest.mark.parametrize(
    "kind", ["embedded", "memory", pytest.param("rabbitmq", marks=pytest.mark.interop)]
)

SMOKE_CHECKS = [
    *("handshake", "topology", "confirms", "get", "concurrent consume"),
    *("ttl and dead lettering", "priority", "reconnection", "teardown"),
]


@pytest.fixture
def run(kind, checkout, request):
    """`run(script)` returns the example's lines, having checked that it kept to its broker."""
    if kind == "embedded":
        return checkout.run
    proxy = request.getfixturevalue("proxy")

    def run(script):
        if kind == "rabbitmq":  # It outlives an example, so a second run must work as the first.
            checkout.run(script, url=proxy.url)
        lines = checkout.run(script, url=proxy.url)
        assert proxy.connections
        if kind == "memory" and script != "quickstart.py":
            stats = request.getfixturevalue("server").stats()
            names = [each["name"] for each in stats["queues"] + stats["exchanges"]]
            assert [name for name in names if name.startswith(("examples.", "amqpg."))] == []
        return lines

    return run


@on_each_broker
def test_quickstart(run):
    confirmed, *greetings = run("quickstart.py")
    assert confirmed == "The broker confirmed 3 messages."
    assert sorted(greetings) == ["Hello, AMQP!", "Hello, gevent!", "Hello, world!"]


@on_each_broker
def test_work_queue(run):
    ways = {}
    for line in run("work_queue.py"):
        way, jobs, at_once = re.fullmatch(r"(.+): (.+) \((\d+) at once\)", line).groups()
        ways[way] = jobs.split(), int(at_once)
    published = [f"{account}{step}" for step in "1234" for account in "abc"]

    assert ways["Ordered"] == (published, 1)
    jobs, at_once = ways["Parallel"]
    assert sorted(jobs) == sorted(published)
    assert 1 < at_once <= 6
    jobs, at_once = ways["Ordered by account"]
    assert sorted(jobs, key=lambda job: job[0]) == sorted(published)  # The sort is stable.
    assert 1 < at_once <= 3


@on_each_broker
def test_rpc_direct(run):
    *replies, unanswered = run("rpc_direct.py")
    assert replies == [
        "tea {'cents': 250}",
        "coffee {'cents': 320}",
        "soup {'error': 'not on the menu'}",
    ]
    assert unanswered.startswith("With no server: ")


@on_each_broker
def test_rpc_reply_queue(run):
    assert run("rpc_reply_queue.py") == [
        "360 = 2 * 2 * 2 * 3 * 3 * 5",
        "1001 = 7 * 11 * 13",
        "97 = 97",
    ]


@on_each_broker
def test_topics(run):
    assert run("topics.py") == [
        "Nobody takes weather.lima",
        "sport.* got sport.oslo",
        "sport.# got sport.oslo",
        "sport.# got sport.tennis.final",
        "*.oslo got sport.oslo",
        "*.oslo got weather.oslo",
        "Returned with NO_ROUTE: gossip 'Have you heard?'",
    ]


@on_each_broker
def test_headers(run):
    assert run("headers.py") == [
        "No rule matches the note",
        "The printer got the contract",
        "The archive got the contract",
        "The archive got the draft",
        "The archive got the memo",
    ]


@on_each_broker
def test_retry(run):
    assert sorted(run("retry.py"), key=lambda line: line.split(":")[0]) == [
        "easy: try 1 worked",
        "flaky: try 1 failed",
        "flaky: try 2 worked",
        "hopeless: try 1 failed",
        "hopeless: try 2 failed",
        "hopeless: try 3 failed",
        "hopeless: dead after 3 tries",
    ]


@on_each_broker
def test_priorities(run):
    lines = run("priorities.py")
    assert lines == ["5 the site is down", "2 a slow page", "2 a wrong total", "0 a typo"]


@on_each_broker
def test_tracing(run):
    traces, tree = zip(*(line.split(" ", 1) for line in run("tracing.py")), strict=True)
    assert len(set(traces)) == 1
    assert tree == (
        "POST /orders",
        "  publish amq.default",
        "    process examples.invoices",
        "      render the invoice",
    )


@on_each_broker
def test_threaded(run):
    months, threads = run("threaded.py")
    assert months == "Reports for months 1 2 3 4 5 6 7 8 9 10 11 12"
    assert re.fullmatch("Written by [234] threads", threads)


@on_each_broker
def test_flask_under_gunicorn(run):
    assert run("flask_under_gunicorn.py") == [
        "The book has 1 receipt",
        "The lamp has 1 receipt",
        "The kite has 1 receipt",
        "gunicorn stopped with exit code 0",
    ]


@on_each_broker
def test_smoke(run):
    assert run("smoke.py") == [f"ok   {check}" for check in SMOKE_CHECKS]


def test_broker_events(checkout):
    lines = checkout.run("broker_events.py")
    assert [line for line in lines if line.startswith("message.")] == [
        "message.enqueued: 'monday' in 'latest'",
        "message.enqueued: 'tuesday' in 'latest'",
        "message.dropped: 'monday' in 'latest' (maxlen)",
        "message.delivered: 'tuesday' in 'latest'",
        "message.acked: 'tuesday' in 'latest'",
    ]
    assert lines.count("connection.authenticated: 'guest'") == 2
    assert lines.count("connection.closed: 'guest'") == 2


@pytest.mark.parametrize("kind", ["memory"])
def test_what_an_interrupted_run_left_does_not_reach_the_next(checkout, url):
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue("examples.tickets", arguments={"x-max-priority": 5})
        channel.publish("", "examples.tickets", "from an earlier run", priority=5)
    assert checkout.run("priorities.py", url=url)[0] == "5 the site is down"


def test_the_index_lists_every_example():
    listed = re.findall(r"\]\(([\w/]+(?:\.py|/README\.md))\)", (EXAMPLES / "README.md").read_text())
    present = [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*/README.md")]
    assert set(listed) == {path.relative_to(EXAMPLES).as_posix() for path in present}
