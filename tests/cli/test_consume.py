import json
from datetime import datetime, timezone
from decimal import Decimal

import pytest

from amqpg.codec.methods import BasicNack
from amqpg.codec.tables import int64

on_ours = pytest.mark.parametrize("kind", ["memory"])


def bodies(out):
    return [json.loads(line)["body"] for line in out.splitlines()]


def test_a_count_takes_so_many_and_does_not_touch_the_rest(cli, filled, drain):
    queue = filled(4)
    assert bodies(cli("consume", queue, "--count", 2)[0]) == ["0", "1"]
    assert [(d.text, d.redelivered) for d in drain(queue)] == [("2", False), ("3", False)]


def test_an_idle_timeout_takes_all_and_leaves_an_auto_delete_queue(cli, filled, depth):
    queue = filled(3, auto_delete=True)
    assert bodies(cli("consume", queue, "--idle-timeout", 0.1)[0]) == ["0", "1", "2"]
    assert depth(queue) == 0


def test_what_cannot_be_written_is_not_acked(spawn, url, filled, depth, eventually):
    queue = filled(3, auto_delete=True)
    with open(__file__, "rb") as read_only:
        process = spawn("consume", queue, "--url", url, stdout=read_only)
    assert process.wait(60) == 1
    assert process.stderr.read().startswith(b"Error: cannot write")
    eventually(lambda: depth(queue) == 3)


def test_a_peek_leaves_everything_in_order(cli, filled, drain, depth, eventually):
    queue = filled(102, auto_delete=True)
    out, err = cli("consume", queue, "--peek")
    assert (bodies(out), err[:17]) == ([str(n) for n in range(100)], "showed 100 of 102")
    eventually(lambda: depth(queue) == 102)
    assert [delivery.text for delivery in drain(queue)] == [str(n) for n in range(102)]


@on_ours
def test_a_peek_gives_back_by_nack_which_newer_quorum_queues_do_not_count(run, proxy, filled):
    run("consume", filled(2), "--peek", "--url", proxy.url)
    assert BasicNack(1, requeue=True).encode() in proxy.sent
    assert BasicNack(2, requeue=True).encode() in proxy.sent


@on_ours
def test_any_message_becomes_one_line_of_plain_json(cli, channel, filled):
    queue, when = filled(), datetime(2030, 1, 2, tzinfo=timezone.utc)
    headers = {"\x1b[2J": [b"\xff", Decimal("1.50"), float("inf"), {"t": when}, None, "\udcff"]}
    channel.publish("", queue, b"\xff\n", headers=headers, timestamp=when, message_id="7")
    out, _ = cli("consume", queue, "--peek", "--json")
    assert out.removesuffix("\n").isprintable()
    stamp = "2030-01-02T00:00:00+00:00"
    record = json.loads(out)
    assert list(record.pop("exact_headers")) == ["\x1b[2J"]
    assert record == {
        "body_base64": "/wo=",
        "exchange": "",
        "routing_key": queue,
        "redelivered": False,
        "headers": {"\x1b[2J": [{"base64": "/w=="}, "1.50", "inf", {"t": stamp}, None, "\udcff"]},
        "properties": {"delivery_mode": 2, "message_id": "7", "timestamp": stamp},
    }


@on_ours
def test_a_kill_while_the_pipe_is_full_loses_nothing(
    spawn, url, server, channel, filled, drain, eventually
):
    queue = filled(auto_delete=True)
    sent = [str(number).ljust(20_000) for number in range(100)]
    for body in sent:
        channel.publish("", queue, body)
    process = spawn("consume", queue, "--url", url)
    out = process.stdout.readline()
    process.kill()
    out += process.stdout.read()
    eventually(lambda: "amqpg consume" not in [c["name"] for c in server.stats()["connections"]])
    written = bodies(out[: out.rindex(b"\n")])
    assert {*written, *(delivery.text for delivery in drain(queue))} == set(sent)


@pytest.fixture
def running(spawn, url, filled):
    """A `consume` without limits that has written its first message."""
    queue = filled(1)
    process = spawn("consume", queue, "--url", url)
    assert bodies(process.stdout.readline()) == ["0"]
    process.queue = queue
    return process


@on_ours
def test_it_runs_until_a_signal(running, server, channel, depth, eventually):
    channel.publish("", running.queue, "later")
    assert bodies(running.stdout.readline()) == ["later"]
    eventually(lambda: server.stats()["messages"]["acked"] == 2)
    running.terminate()
    assert (running.wait(60), running.stderr.read(), depth(running.queue)) == (0, b"", 0)


@on_ours
def test_it_fails_when_the_broker_goes(running, server):
    server.close_connections()
    assert (running.wait(60), running.stderr.read().count(b"\n")) == (3, 1)


def test_it_fails_when_the_queue_goes(running, channel):
    channel.delete_queue(running.queue)
    assert running.wait(60) == 1
    assert running.queue in running.stderr.read().decode()


def test_what_it_writes_is_published_back_as_the_same_messages(cli, channel, filled, drain):
    queue, other, when = filled(), filled(), datetime(2030, 1, 2, tzinfo=timezone.utc)
    headers = {"wide": int64(1), "at": when, "bytes": b"\xff", "list": [Decimal("1.5")], "n": 1}
    for body in b"\xff\n", b"", "\u2028é".encode():
        for key in queue, other:
            channel.publish("", key, body, headers=headers, timestamp=when, expiration=600)
    out, _ = cli("consume", queue, "--count", 3)
    cli("publish", "--records", stdin=out.encode())
    again, originals = ([(d.body, d.exact_properties()) for d in drain(q)] for q in (queue, other))
    assert again == originals and len(again) == 3


@on_ours
def test_an_edited_record_goes_as_edited_and_a_bad_one_is_named(cli, channel, filled, drain):
    queue, other = filled(), filled()
    channel.publish("", queue, headers={"wide": int64(1)})
    lines = cli("consume", queue, "--count", 1)[0].replace('"wide": 1', '"wide": 2') + "[]"
    _, err = cli("publish", "--records", "-k", other, stdin=lines.encode(), code=1)
    assert "line 2: is no record" in err
    assert [delivery.headers for delivery in drain(other)] == [{"wide": 2}]


@pytest.mark.parametrize("kind", ["disk"])
def test_a_peek_counts_toward_no_limit_even_if_it_is_killed(
    cli, spawn, url, filled, drain, depth, eventually
):
    queue = filled(2, arguments={"x-queue-type": "quorum", "x-delivery-limit": 0})
    assert bodies(cli("consume", queue, "--peek")[0]) == ["0", "1"]
    process = spawn("consume", queue, "--peek", "--idle-timeout", 60, "--url", url)
    assert bodies(process.stdout.readline()) == ["0"]
    process.kill()
    eventually(lambda: depth(queue) == 2)
    found = [(d.text, d.redelivered, d.headers["x-delivery-count"]) for d in drain(queue)]
    assert found == [("0", False, 0), ("1", False, 0)]
