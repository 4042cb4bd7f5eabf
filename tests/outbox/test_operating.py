"""`status --check`, and choosing among dead events."""

from amqpg_outbox import Undeliverable
from tests.outbox import test_cli
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.support.processes import reserved_port

cli = test_cli.cli


@on_our_broker
def test_check_fails_without_processes_and_while_an_event_is_parked(
    cli, shop, bus, url, eventually
):
    def problems(**env):
        return cli("status", "--json", **env)["problems"]

    assert "no relay is at work" in cli("status", "--check", code=1)
    subscriber = shop.subscriber(bus, lambda session, event: 1 / event.payload)
    with subscriber, shop.relay(bus.sink()):
        eventually(lambda: shop.status().relays and problems() == [])
        cli("status", "--check")
        shop.add(0, key="k")
        shop.add(0)
        eventually(lambda: bus.depth(bus.dead) == 2)
        assert "parked     2" in cli("status", "--check", code=1)
        assert problems(AMQP_URL=url) == [f"{bus.queue} has 2 parked events"]
        cli("dead", "discard", "--all", "--queue", bus.queue, AMQP_URL=url)
        eventually(lambda: problems() == [])
    shop.add(1)
    late = cli("status", "--check", "--max-age", "0", code=1)
    assert "has been pending" in late and f"{bus.queue} has no process" in late
    with reserved_port() as port:
        assert "dead queues" in str(problems(AMQP_URL=f"amqp://127.0.0.1:{port}"))
    bus.channel.delete_queue(bus.queue)
    assert "has no process" not in cli("status", AMQP_URL=url)


@on_sqlite
@on_our_broker
def test_a_parked_message_with_no_id_is_counted_without_the_broker(
    cli, shop, bus, eventually, monkeypatch
):
    monkeypatch.setattr("amqpg_outbox.subscriber.housekeeping._COUNT_INTERVAL", 0)
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    bus.channel.publish("", bus.queue, json=1)
    with subscriber:
        eventually(lambda: "1 parked event" in cli("status"))


def test_events_that_nobody_subscribes_to_are_told_apart_and_purged(cli, shop, sink):
    sink.judge = lambda payload: Undeliverable("no queue")
    shop.add(*range(205), type="click.left")
    [wanted] = shop.add("wanted", type="order.paid")
    shop.relay(sink).run_once()
    [skipped] = shop.add("skipped")
    assert not any("dead" in problem for problem in cli("status", "--json")["problems"])
    cli("skip", skipped)
    status = cli("status")
    assert "dead        207  206 with no subscriber" in status and "1 skipped event" in status
    assert [e["id"] for e in cli("dead", "list", "--failed", "--json")["events"]] == [skipped]
    assert cli("dead", "replay", "--type", "*.paid") == "replayed 1\n"
    assert cli("dead", "discard", "--unsubscribed", "--until", "1h") == "discarded 0\n"
    assert cli("dead", "discard", "--unsubscribed") == "discarded 205\n"
    assert ([event.id for event in shop.pending()], shop.status().dead) == ([wanted], 1)


@on_sqlite
@on_our_broker
def test_a_dead_queue_is_filtered_under_the_name_that_the_log_gives(cli, shop, bus, url, caplog):
    def fail_here(session, event):
        raise RuntimeError(f"No {event.payload}")

    broken = shop.subscriber(bus, fail_here)
    broken.declare()
    for payload, type in [("van", "order.sent"), ("stock", "order.paid"), ("card", "cart.paid")]:
        bus.send(payload, type=type)
    broken.drain()
    assert f"goes to '{bus.dead}'" in caplog.text

    def dead(*arguments, **options):
        return cli("dead", *arguments, "--queue", bus.dead, AMQP_URL=url, **options)

    def ids(*conditions):
        return [event["id"] for event in dead("list", "--json", *conditions)["events"]]

    assert ids("--type", "order.#", "--since", "1h") == ["van", "stock"]
    assert ids("--error", "no CARD", "--since", "2020-01-01T00:00Z") == ["card"]
    assert ids("--until", "2020-01-01") == []
    assert "in fail_here\n" in dead("list", "--traceback")
    assert "neither an age" in dead("list", "--since", "yesterday", code=2)
    assert dead("replay", "--type", "*.paid", "--error", "stock") == "replayed 1\n"
    shop.subscriber(bus).drain()
    assert (shop.effects(), ids()) == (["stock"], ["van", "card"])
