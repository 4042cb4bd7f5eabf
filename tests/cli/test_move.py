import json

import pytest

import amqpg
from amqpg.broker import Broker, Permissions, User
from amqpg.codec.tables import int64

on_ours = pytest.mark.parametrize("kind", ["memory"])


def texts(deliveries):
    return [delivery.text for delivery in deliveries]


def numbers(*bounds):
    return [str(number) for number in range(*bounds)]


def test_everything_moves_in_order(cli, filled, drain, depth):
    source, destination = filled(250), filled()
    assert json.loads(cli("move", source, destination, "--json")[0])["moved"] == 250
    assert (texts(drain(destination)), depth(source)) == (numbers(250), 0)


def test_some_move_to_another_broker_with_their_properties(cli, channel, filled, drain):
    source = filled()
    for text in "abc":
        channel.publish("", source, text, message_id=text, expiration=600, persistent=False)
    with Broker.in_memory(port=0) as other:
        _, err = cli("move", source, source, "--to-url", other.url, "--declare", "--count", 2)
        copies = [message.properties for message in other.peek(source)]
    assert err.endswith("moved 2 of 3 messages\n")
    assert [(p.message_id, p.expiration, p.delivery_mode) for p in copies] == [
        ("a", "600000", 1),
        ("b", "600000", 1),
    ]
    assert [(d.text, d.redelivered) for d in drain(source)] == [("c", False)]


@on_ours
def test_a_missing_destination_touches_nothing(cli, filled, drain):
    source = filled(1)
    assert "no queue 'typo'" in cli("move", source, "typo", code=1)[1]
    assert [delivery.redelivered for delivery in drain(source)] == [False]


def test_what_the_destination_refuses_stays_in_the_source(cli, filled, drain, depth, eventually):
    source = filled(1100, auto_delete=True)
    destination = filled(arguments={"x-max-length": 150, "x-overflow": "reject-publish"})
    assert "150 messages moved" in cli("move", source, destination, code=1)[1]
    eventually(lambda: depth(source) == 950)
    assert texts(drain(destination) + drain(source)) == numbers(1100)


@on_ours
def test_nothing_is_acked_before_its_confirm(spawn, url, server, filled, depth, eventually):
    source = filled(5)
    with Broker.in_memory(port=0) as other:
        other.raise_alarm()
        process = spawn("move", source, "q", "--declare", "--url", url, "--to-url", other.url)
        eventually(lambda: server.stats()["messages"]["unacked"] == 1)  # the first goes alone
        process.kill()
    eventually(lambda: depth(source) == 5)


@on_ours
def test_a_slow_move_shows_progress(spawn, proxy, filled):
    source, destination = filled(8), filled()
    proxy.delay(0.08, "down")
    _, err = spawn("move", source, destination, "--url", proxy.url).communicate(timeout=90)
    assert b"moving: 100%" in err


@on_ours
def test_messages_that_come_back_do_not_go_round(cli, filled, depth, eventually):
    source = filled(3)
    back = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": source}
    out, _ = cli("move", source, filled(arguments=back), "--json")
    assert json.loads(out) == {"moved": 3, "found": 3}
    eventually(lambda: depth(source) == 3)


def test_a_copy_keeps_its_key_and_properties_and_reaches_no_other_queue(
    cli, channel, filled, drain, depth
):
    source, destination, bystander = filled(), filled(), filled()
    headers = {"CC": [source], "wide": int64(1)}
    sent = amqpg.Properties(headers=headers, expiration="600000", user_id="guest", priority=3)
    channel.publish_exact_nowait("", bystander, b"x", sent).wait()
    cli("move", source, destination)
    (copy,) = drain(destination)
    assert (copy.routing_key, depth(bystander), depth(source)) == (bystander, 1, 0)
    assert copy.exact_properties() == channel.get(bystander).exact_properties()
    assert copy.delivery_mode is None


@pytest.mark.parametrize("padding", [0, 255])
def test_a_copy_can_be_retried_by_its_own_exchange_and_key(
    cli, channel, filled, name, depth, padding
):
    """That is where Celery sends a task's retry."""
    destination = channel.declare_queue(name().ljust(padding, "x")).name
    cli("move", filled(1), destination)
    copy = channel.get(destination)
    channel.publish(copy.exchange, copy.routing_key, "again")
    assert depth(destination) == 1
    channel.delete_queue(destination)
    with pytest.raises(amqpg.NotFound):
        channel.declare_exchange(copy.exchange, passive=True)


def test_a_permission_by_prefix_is_enough_and_a_lack_of_it_is_explained(run):
    users = [
        User("app", "pw", permissions={"/": Permissions(*[r"^(jobs|amq\.default$)"] * 3)}),
        User("exact", "pw", permissions={"/": Permissions(*[r"^jobs(\.old)?$"] * 3)}),
    ]
    with Broker.in_memory(port=0, users=users) as broker:
        app, exact = (broker.url.replace("//", f"//{user.name}:pw@") for user in users)
        run("publish", "--url", app, "--declare", "-k", "jobs.old", "x")
        command = "move", "jobs.old", "jobs", "--declare", "--url"
        assert "takes the exchange 'jobs.amqpg-moved'" in run(*command, exact, code=1)[1]
        run(*command, app)
        assert [message.routing_key for message in broker.peek("jobs")] == ["jobs.old"]


@on_ours
def test_a_dead_letter_can_go_back_by_way_of_a_delay_queue(cli, channel, filled, depth, eventually):
    work, dead = filled(), filled()
    back = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": work}
    channel.publish("", dead, headers={"x-death": [{"queue": work, "reason": "expired"}]})
    cli("move", dead, filled(arguments=back))
    eventually(lambda: depth(work) == 1)


@on_ours
def test_a_refused_message_is_named_and_the_rest_go_on_once_each(cli, channel, filled, drain):
    source = filled(30)
    channel.publish("", source, "x" * 2000, message_id="big")
    for number in range(30, 60):
        channel.publish("", source, str(number), user_id="guest")
    with Broker.in_memory(port=0, max_message_size=1000, users=[User("app", "pw")]) as other:
        to_url = other.url.replace("//", "//app:pw@")
        _, err = cli("move", source, "q", "--declare", "--to-url", to_url, code=1)
        copies = other.peek("q")
    assert [copy.body.decode() for copy in copies] == numbers(60)
    assert copies[-1].properties.headers == {"x-original-user-id": "guest"}
    assert "stays behind: message 31 " in err and "id 'big'" in err and "user_id of 30" in err
    assert [delivery.message_id for delivery in drain(source)] == ["big"]
