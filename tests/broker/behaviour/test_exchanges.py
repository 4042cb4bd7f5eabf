import pytest
from pika.spec import Basic, Exchange, Queue

from tests.broker.behaviour.outcomes import closes_channel, exchange_exists


@pytest.mark.parametrize(
    ("exchange", "type_"),
    [
        ("amq.direct", "direct"),
        ("amq.fanout", "fanout"),
        ("amq.topic", "topic"),
        ("amq.match", "headers"),
        ("amq.headers", "headers"),
    ],
)
def test_the_standard_exchanges_exist_and_stay(channel, queue, exchange, type_):
    channel.declare_exchange(exchange, type_, durable=True)
    channel.bind(queue, exchange, queue)
    channel.publish(exchange, queue, queue)
    channel.unbind(queue, exchange, queue)
    assert queue in channel.bodies(queue)
    with closes_channel(403, f"deletion of system exchange '{exchange}' in vhost '/' not allowed"):
        channel.call(Exchange.Delete(exchange=exchange))


def test_new_amq_names_are_reserved(channel):
    with closes_channel(403, "exchange name 'amq.mine' contains reserved prefix 'amq.*'"):
        channel.declare_exchange("amq.mine")


@pytest.mark.parametrize(
    "touch",
    [
        lambda queue: Exchange.Declare(exchange=""),
        lambda queue: Exchange.Declare(exchange="", passive=True),
        lambda queue: Exchange.Delete(exchange=""),
        lambda queue: Exchange.Bind(destination="", source="amq.direct"),
        lambda queue: Exchange.Bind(destination="amq.direct", source=""),
        lambda queue: Exchange.Unbind(destination="", source="amq.direct"),
        lambda queue: Queue.Bind(queue=queue, exchange="", routing_key="key"),
        lambda queue: Queue.Unbind(queue=queue, exchange="", routing_key=queue),
    ],
    ids=lambda touch: touch("").NAME,
)
def test_the_default_exchange_cannot_be_touched(channel, queue, touch):
    with closes_channel(403, "operation not permitted on the default exchange"):
        channel.call(touch(queue))


@pytest.mark.parametrize(
    ("change", "field", "detail"),
    [
        ({"kind": "topic"}, "type", "'topic' but current is 'direct'"),
        ({"durable": True}, "durable", "'true' but current is 'false'"),
        ({"auto_delete": True}, "auto_delete", "'true' but current is 'false'"),
        ({"internal": True}, "internal", "'true' but current is 'false'"),
        (
            {"arguments": {"alternate-exchange": "other"}},
            "alternate-exchange",
            "the value 'other' of type 'longstr' but current is none",
        ),
    ],
)
def test_a_redeclare_must_be_equivalent(channel, name, change, field, detail):
    exchange = channel.declare_exchange(name())
    channel.declare_exchange(exchange, arguments={"unknown": "is not compared"})
    channel.declare_exchange(exchange, passive=True, **change)
    text = f"inequivalent arg '{field}' for exchange '{exchange}' in vhost '/': received {detail}"
    with closes_channel(406, text):
        channel.declare_exchange(exchange, **change)


def test_an_alternate_exchange_must_be_a_name(channel, name):
    with closes_channel(406) as caught:
        channel.declare_exchange(name(), arguments={"alternate-exchange": 1})
    assert "'alternate-exchange'" in caught.value.text


@pytest.mark.parametrize(
    "use",
    [
        lambda missing, queue: Exchange.Declare(exchange=missing, passive=True),
        lambda missing, queue: Exchange.Bind(destination=missing, source="amq.direct"),
        lambda missing, queue: Exchange.Bind(destination="amq.direct", source=missing),
        lambda missing, queue: Queue.Bind(queue=queue, exchange=missing, routing_key=""),
    ],
    ids=lambda use: use("", "").NAME,
)
def test_a_missing_exchange_is_not_found(channel, queue, name, use):
    missing = name()
    with closes_channel(404, f"no exchange '{missing}' in vhost '/'"):
        channel.call(use(missing, queue))


def test_a_publish_to_a_missing_exchange_is_not_found(channel, new_exchange):
    exchange = new_exchange()
    assert channel.publish(exchange, "key")
    channel.call(Exchange.Delete(exchange=exchange))
    with closes_channel(404, f"no exchange '{exchange}' in vhost '/'") as caught:
        channel.publish(exchange, "key")
    assert caught.value.cause == (60, 40)


def test_removing_what_is_missing_succeeds(channel, queue, name):
    for method in [
        Exchange.Delete(exchange=name()),
        Exchange.Unbind(destination=name(), source=name()),
        Queue.Unbind(queue=name(), exchange=name(), routing_key=""),
        Queue.Unbind(queue=queue, exchange="amq.direct", routing_key="never bound"),
        Queue.Delete(queue=name()),
    ]:
        assert type(channel.call(method)).__name__ == f"{type(method).__name__}Ok"


def test_an_internal_exchange_takes_messages_only_from_exchanges(channel, queue, new_exchange):
    outer, inner = new_exchange("fanout"), new_exchange("fanout", internal=True)
    channel.bind_exchange(inner, outer)
    channel.bind(queue, inner)
    channel.publish(outer, "", "through")
    assert channel.bodies(queue) == ["through"]
    with closes_channel(403, f"cannot publish to internal exchange '{inner}' in vhost '/'"):
        channel.publish(inner, "")


def test_if_unused_spares_an_exchange_that_has_bindings(peer, channel, queue, new_exchange):
    source, destination = new_exchange(), new_exchange()
    channel.bind(queue, source)
    channel.bind_exchange(destination, source)
    channel.call(Exchange.Delete(exchange=destination, if_unused=True))
    assert not exchange_exists(peer, destination)
    with closes_channel(406, f"exchange '{source}' in vhost '/' in use"):
        channel.call(Exchange.Delete(exchange=source, if_unused=True))


def test_bindings_in_and_out_go_with_their_exchange(channel, queue, new_exchange):
    outer, inner = new_exchange(), new_exchange()
    channel.bind_exchange(inner, outer)
    channel.bind(queue, inner)
    channel.publish(outer, "", "before")
    channel.call(Exchange.Delete(exchange=inner))
    channel.declare_exchange(inner)
    channel.publish(inner, "", "no way out")
    channel.bind(queue, inner)
    channel.publish(outer, "", "no way in")
    assert channel.bodies(queue) == ["before"]


def test_an_auto_delete_exchange_goes_with_its_last_binding(peer, channel, queue, new_exchange):
    exchange = new_exchange(auto_delete=True)
    channel.unbind(queue, exchange, "never bound")
    channel.bind(queue, exchange, "a")
    channel.bind(queue, exchange, "b")
    channel.unbind(queue, exchange, "a")
    assert exchange_exists(peer, exchange)
    channel.unbind(queue, exchange, "b")
    assert not exchange_exists(peer, exchange)


def test_auto_deletion_runs_up_a_chain(peer, channel, queue, new_exchange):
    outer, inner = new_exchange(auto_delete=True), new_exchange(auto_delete=True)
    channel.bind_exchange(inner, outer)
    channel.bind(queue, inner)
    channel.delete(queue)
    assert not exchange_exists(peer, inner)
    assert not exchange_exists(peer, outer)


def test_nowait_methods_take_effect_without_a_reply(peer, channel, name):
    outer, inner, queue = name(), name(), name()
    for method in [
        Exchange.Declare(exchange=outer, nowait=True),
        Exchange.Declare(exchange=inner, nowait=True),
        Exchange.Bind(destination=inner, source=outer, nowait=True),
        Queue.Declare(queue=queue, nowait=True),
        Queue.Bind(queue=queue, exchange=inner, routing_key="", nowait=True),
        Queue.Purge(queue=queue, nowait=True),
        Basic.Consume(queue=queue, consumer_tag="mine", nowait=True),
    ]:
        channel.send(method)
    channel.publish(outer, "", "a")
    assert channel.receive().method.consumer_tag == "mine"
    for method in [
        Basic.Cancel("mine", nowait=True),
        Exchange.Unbind(destination=inner, source=outer, nowait=True),
        Exchange.Delete(exchange=inner, nowait=True),
        Queue.Delete(queue=queue, nowait=True),
    ]:
        channel.send(method)
    assert isinstance(channel.call(Basic.Qos()), Basic.QosOk)
    assert not exchange_exists(peer, inner)


def test_the_trace_exchange_takes_bindings_but_no_publish(channel, queue):
    channel.bind(queue, "amq.rabbitmq.trace", "#")
    with closes_channel(403, "cannot publish to internal exchange ..."):
        channel.publish("amq.rabbitmq.trace", "")
