"""What comes back after a drop, and what does not."""

import re
from contextlib import suppress

import gevent
import pytest
from gevent.event import Event
from gevent.queue import Queue

import amqpg
from amqpg.broker import Broker
from amqpg.client.recovery.replay import Replay
from amqpg.codec import methods


@pytest.fixture
def reconnects():
    return Queue()


@pytest.fixture
def troubles():
    return []


@pytest.fixture
def proxied(proxy, connect, reconnects, troubles):
    return connect(
        proxy.url,
        on_reconnect=lambda: reconnects.put(None),
        on_consumer_error=lambda consumer, error: troubles.append((consumer, error)),
    ).channel()


@pytest.fixture
def drop(proxy, reconnects):
    """Cut the sockets, wait for recovery, and return what the client sent for it."""

    def drop():
        old = proxy.connections
        proxy.cut()
        reconnects.get(timeout=30)
        return b"".join(link.sent for link in proxy.links[old:])

    return drop


def test_the_whole_connection_is_replayed_in_phases(
    proxy, proxied, channel, name, reconnects, eventually
):
    other, seen = proxied.connection.channel(), []
    front, back, queue = name("front"), name("back"), name("queue")
    arguments = {"x-max-length": 9}
    other.declare_queue(queue, arguments=arguments)
    arguments["x-max-length"] = 1
    proxied.consume(queue, seen.append, prefetch=3, ack="manual")
    proxied.declare_exchange(back, "fanout")
    other.bind_queue(queue, back)
    other.declare_exchange(front, "headers")
    proxied.bind_exchange(back, front, arguments={"a": 1})
    proxied.publish(front, "", mandatory=False)

    proxy.refuse()
    proxy.cut()
    eventually(lambda: proxy.refused)
    channel.delete_queue(queue)
    channel.delete_exchange(front)
    channel.delete_exchange(back)
    waiting = [proxied.publish_nowait(front, "", headers={"a": 1}) for _ in range(5)]
    proxy.restore()
    reconnects.get(timeout=30)

    phases = (methods.ExchangeDeclare, methods.QueueDeclare, methods.QueueBind, methods.BasicQos)
    places = [proxy.links[2].sent.rindex(each.ID) for each in (*phases, methods.BasicConsume)]
    assert places == sorted(places)
    for confirmation in waiting:
        confirmation.wait()
    eventually(lambda: len(seen) == 3)
    assert channel.declare_queue(queue, arguments={"x-max-length": 9}).message_count == 2


def test_publishing_waits_for_the_topology_even_if_only_its_own_socket_saw_the_drop(
    proxy, proxied, channel, name, eventually
):
    queue = proxied.declare_queue(name()).name
    proxied.publish("", queue)
    consuming, publishing = proxy.links
    consuming.cut_at(methods.ChannelOpen.ID)  # like a restarted broker, it resets when spoken to
    channel.delete_queue(queue)
    publishing.cut()
    eventually(lambda: proxied.connection.last_error)
    proxied.publish("", queue)


def test_a_drop_during_the_replay_starts_it_over(
    proxy, proxied, channel, name, reconnects, eventually
):
    queue = proxied.declare_queue()
    proxied.bind_queue(queue, "amq.direct", key := name())
    proxy.cut()
    proxy.cut_at(methods.QueueBind.ID)
    eventually(lambda: proxy.connections > 2)
    proxy.restore()
    reconnects.get(timeout=30)
    channel.publish("amq.direct", key, "bound")
    assert proxied.get(queue).text == "bound"


def test_a_replay_that_gets_no_answer_is_given_up(proxy, connect, eventually):
    channel = connect(proxy.url, timeout=0.5, connect_timeout=0.5).channel()
    channel.declare_queue(timeout=30)
    proxy.delay(0.02, "down")
    proxy.cut()
    eventually(
        lambda: proxy.links[1:] and methods.ChannelOpen.ID in proxy.links[-1].sent, interval=0.001
    )
    stuck = proxy.links[-1]
    stuck.black_hole()
    eventually(lambda: not stuck.is_open and channel.connection.is_ready)


def test_a_server_named_queue_comes_back_as_one_and_all_follow_its_name(
    proxied, channel, name, drop, eventually
):
    queue, seen = proxied.declare_queue(), []
    old, passive = queue.name, proxied.declare_queue(queue.name, passive=True)
    proxied.bind_queue(old, "amq.direct", key := name())
    consumers = [
        proxied.consume(queue, seen.append),
        proxied.connection.channel().consume(old, seen.append),
    ]
    for _ in range(2):
        sent = drop()
    assert queue.name != old and sent.count(methods.QueueDeclare.ID) == 1
    assert {passive.name, *(each.queue for each in consumers)} == {queue.name}
    assert proxied.declare_queue(queue, passive=True).consumer_count == 2
    channel.publish("amq.direct", key)
    assert eventually(lambda: seen)[0].queue == queue.name


def test_a_server_named_queue_that_survived_is_kept(proxied, drop):
    queue = proxied.declare_queue(exclusive=False)
    proxied.publish("", old := queue.name, "kept")
    drop()
    assert (queue.name, proxied.get(queue).text) == (old, "kept")


def test_an_exclusive_queue_still_locked_by_our_old_connection_is_retried(
    proxy, proxied, channel, queue, name, fill, reconnects, eventually
):
    connection, seen = proxied.connection, []
    locked = proxied.declare_queue(name(), exclusive=True)
    proxied.declare_exchange(exchange := name(), "fanout", auto_delete=True)
    proxied.bind_queue(locked, exchange)
    consumer = proxied.consume(locked, seen.append)
    proxied.consume(queue, seen.append)
    old = proxy.links[0]
    old.black_hole("up")  # the broker never hears that the client has left
    old._client.sendall(b"\x09" * 8)

    eventually(lambda: isinstance(connection.last_error, amqpg.ResourceLocked))
    eventually(lambda: channel.declare_queue(queue).consumer_count == 2)
    fill(queue, ["for the old connection", "for the new"])
    eventually(lambda: seen)
    assert not connection.is_ready and reconnects.empty()
    old.cut()
    reconnects.get(timeout=30)
    eventually(lambda: consumer.is_active)

    def arrives():
        channel.publish(exchange, "", "won back", mandatory=False)
        return "won back" in [each.text for each in seen]

    eventually(arrives)


@pytest.mark.parametrize(
    "exclusive, moment",
    [(True, methods.ExchangeDeclare), (False, methods.QueueDeclare), (False, methods.QueueBind)],
)
def test_what_our_old_connection_takes_along_during_recovery_is_back_when_it_ends(
    proxy, connect, channel, name, reconnects, eventually, monkeypatch, exclusive, moment
):
    def is_there():
        with suppress(amqpg.ResourceLocked):
            try:
                channel.declare_queue(queue, passive=True)
            except amqpg.NotFound:
                return False
        return True

    def request(replay, method, send=Replay._request):
        reply = send(replay, method)
        names = {getattr(method, "exchange", None), getattr(method, "queue", None)}
        if isinstance(method, moment) and names & {back, queue} and lingering:
            lingering.pop().cut()
            eventually(lambda: not is_there())
        return reply

    def note_reconnect():
        reconnects.put(None)
        monkeypatch.setattr(Replay, "_restore", lambda *_: None)  # later tries must not be needed

    proxied, seen = connect(proxy.url, on_reconnect=note_reconnect).channel(), []
    front, back, queue = name("front"), name("back"), name("queue")
    for exchange in front, back:
        proxied.declare_exchange(exchange, "fanout", auto_delete=True)
    proxied.declare_queue(queue, exclusive=exclusive, auto_delete=True)
    proxied.bind_exchange(back, front)
    proxied.bind_queue(queue, back)
    proxied.consume(queue, seen.append)
    monkeypatch.setattr(Replay, "_request", request)
    lingering = [old := proxy.links[0]]
    old.black_hole("up")
    old._client.sendall(b"\x09" * 8)

    reconnects.get(timeout=30)
    assert not lingering
    channel.publish(front, "", "routed")
    assert eventually(lambda: seen)[0].text == "routed"


def test_what_is_gone_is_not_replayed(proxied, queue, name, drop, eventually):
    def make(label, **options):
        return proxied.declare_queue(name(f"gone-{label}"), **options)

    proxied.declare_exchange(kept := name("kept"))
    proxied.bind_queue(deleted := make("deleted"), kept, "gone-with-its-queue")
    proxied.delete_queue(deleted)
    proxied.declare_exchange(exchange := name("gone-exchange"))
    proxied.bind_queue(queue, exchange, "gone-with-its-exchange")
    proxied.delete_exchange(exchange)
    proxied.bind_queue(queue, kept, "gone-unbound", arguments={"a": 1, "b": 2})
    proxied.unbind_queue(queue, kept, "gone-unbound", arguments={"b": 2, "a": 1})
    proxied.consume(queue, print).cancel()

    outer, inner = name("gone-outer"), name("gone-inner")
    for each in (outer, inner):
        proxied.declare_exchange(each, auto_delete=True)
    proxied.bind_exchange(inner, outer)
    proxied.bind_queue(temporary := make("auto-deleted", auto_delete=True), inner)
    proxied.consume(temporary, print).cancel()

    make("expired", arguments={"x-expires": 1})
    with pytest.raises(amqpg.PreconditionFailed):
        make("refused", arguments={"x-max-length": "many"})
    sent = drop()
    assert kept.encode() in sent and not re.findall(rb"gone-[\w-]+", sent)
    assert methods.BasicConsume.ID not in sent


@pytest.mark.parametrize("kind", ["memory"])
def test_the_record_is_back_to_its_size_after_ten_thousand_temporary_queues(channel, queue):
    services = channel.connection._state.services
    context = channel._state.context

    def size():
        entities = [*services.topology.exchanges.values(), *services.topology.queues.values()]
        bindings = [binding for entity in entities for binding in entity.incoming]
        parts = (entities + bindings, services.subscriptions, services.observers)
        return [len(each) for each in (*parts, context.subscriptions, context.receivers)]

    def churn(count):
        for number in range(count):
            temporary = channel.declare_queue(auto_delete=True)
            if number % 10:
                channel.delete_queue(temporary)
            else:
                channel.bind_queue(temporary, "amq.topic", temporary.name)
                channel.consume(temporary, print).cancel()

    first = size()
    gevent.joinall([gevent.spawn(churn, 1000) for _ in range(10)], raise_error=True)
    assert size() == first


def test_a_declaration_that_is_now_refused_holds_up_nothing(
    proxied, channel, name, drop, eventually, caplog
):
    changed = proxied.declare_queue(name()).name
    other = proxied.declare_queue()
    channel.delete_queue(changed)
    channel.declare_queue(changed, arguments={"x-max-length": 1})
    drop()
    assert proxied.get(other) is None and proxied.connection.is_ready
    assert isinstance(proxied.connection.last_error, amqpg.PreconditionFailed)
    assert changed in caplog.text


def test_a_consumer_whose_queue_is_missing_keeps_trying_while_the_others_run(
    proxy, proxied, channel, queue, name, fill, troubles, reconnects, eventually
):
    missing, seen = channel.declare_queue(name()).name, []
    unlucky = proxied.consume(missing, lambda each: seen.append(each.text))
    proxied.bind_queue(missing, "amq.direct", missing)
    proxied.consume(queue, lambda each: seen.append(each.text))
    proxy.refuse()
    proxy.cut()
    channel.delete_queue(missing)
    proxy.restore()
    reconnects.get(timeout=30)
    fill(queue, ["other"])
    eventually(lambda: seen == ["other"] and len(troubles) > 2)
    assert {(each, type(error)) for each, error in troubles} == {(unlucky, amqpg.NotFound)}
    assert not unlucky.is_active and missing in str(unlucky.last_error)

    channel.declare_queue(missing)
    eventually(
        lambda: channel.publish("amq.direct", missing, "back", mandatory=False) or "back" in seen
    )
    assert channel.declare_queue(missing).consumer_count == 1


def test_a_cancel_by_the_broker_is_reported_and_resubscribed(
    proxied, channel, queue, fill, troubles, drop, eventually, caplog
):
    seen = []
    consumer = proxied.consume(queue, seen.append)
    channel.delete_queue(queue)
    eventually(lambda: troubles)
    assert "broker cancelled" in str(troubles[0][1]) and "broker cancelled" in caplog.text
    drop()
    channel.declare_queue(queue)
    fill(queue, ["again"])
    eventually(lambda: seen and consumer.is_active)
    assert channel.declare_queue(queue).consumer_count == 1


@pytest.mark.parametrize("auto_delete", [False, True])
def test_a_consumers_wire_that_the_broker_closes_reopens(troubles, eventually, auto_delete):
    def note(consumer, error):
        troubles.append(error)

    with (
        Broker.in_memory(port=0, consumer_timeout=0.05) as broker,
        amqpg.Connection(broker.url, on_consumer_error=note) as connection,
    ):
        channel, held = connection.channel(), []
        queue = channel.declare_queue("slow", auto_delete=auto_delete)
        channel.bind_queue(queue, "amq.fanout")
        consumer = channel.consume(queue, held.append, ack="manual")
        channel.publish("amq.fanout", "", "too slow")
        eventually(lambda: troubles)
        assert isinstance(troubles[0], amqpg.PreconditionFailed) and not held[0].ack()

        def arrives():
            if consumer.is_active:
                channel.publish("amq.fanout", "", "later", mandatory=False)
            return "later" in [each.text for each in held]

        eventually(arrives)


def test_an_ack_from_before_the_drop_is_never_sent(proxy, proxied, queue, fill, drop, eventually):
    fill(queue, ["got", "consumed"])
    got, held = proxied.get(queue), []
    proxied.consume(queue, held.append, ack="manual")
    eventually(lambda: held)
    drop()
    eventually(lambda: len(held) == 3)
    assert held[0].tag == held[1].tag
    assert not got.ack() and not held[0].ack()
    proxied.declare_queue(queue)
    assert methods.BasicAck.ID not in proxy.sent
    assert held[1].ack()


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"key": lambda each: "one"}])
def test_a_redelivery_does_not_overlap_its_running_handler(
    proxied, channel, queue, fill, drop, eventually, options
):
    fill(queue, ["a", "b"])
    events, go = [], Event()

    def handle(delivery):
        events.append(f"start {delivery.text}")
        go.wait()
        events.append(f"end {delivery.text}")

    proxied.consume(queue, handle, **options)
    eventually(lambda: events)
    drop()
    eventually(lambda: proxied.declare_queue(queue).message_count == 0)
    assert events == ["start a"]
    go.set()
    eventually(lambda: len(events) == 6)
    assert events[:2] == ["start a", "end a"]
    assert sorted(events[2::2]) == ["start a", "start b"]


def test_a_loop_over_deliveries_goes_on_after_a_drop(proxied, queue, fill, drop):
    fill(queue, ["a", "b"])
    stream = proxied.deliveries(queue)
    first = next(stream)
    drop()
    again = [next(stream), next(stream)]
    assert not first.ack() and {each.text for each in again if each.ack()} == {"a", "b"}


def test_a_close_by_the_broker_is_recovered_from(server, connect, eventually):
    drops, seen = [], []
    channel = connect(on_disconnect=drops.append).channel()
    queue = channel.declare_queue()
    old = queue.name
    channel.consume(queue, seen.append)
    server.close_connections()
    eventually(lambda: drops and channel.connection.is_ready)
    channel.publish("", queue.name)
    eventually(lambda: seen)
    assert "320" in str(drops[0]) and queue.name != old
