"""The exchange and queue methods, from their frames to `operations.topology` and back."""

from __future__ import annotations

from typing import TYPE_CHECKING

from amqpg.broker.access.control import Action, Resource
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.model.vhost import check_not_default
from amqpg.broker.operations import topology
from amqpg.broker.protocol.header_summary import DIRECT_REPLY
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.protocol.channel import Channel


def queue_name(channel: Channel, given: str) -> str:
    """The queue that a request means: an empty name stands for the one declared last."""
    if not given and not channel.last_queue:
        raise Refusal(Reply.NOT_FOUND, "no previously declared queue")
    return given or channel.last_queue


def _one_line(name: str) -> str:
    """RabbitMQ drops line breaks from the names in declarations and bindings."""
    return name.replace("\n", "").replace("\r", "")


class _Request:
    """A client as the actor of one request."""

    def __init__(self, channel: Channel, request: Method) -> None:
        self.vhost = channel.client.vhost
        self.permits = channel.client.permits
        self.owner: object = channel.client
        self._channel = channel
        self._is_answered = not getattr(request, "no_wait", False)

    def permit(self, action: Action, kind: Resource, name: str) -> None:
        self._channel.permit(action, kind, name)

    def note(self, deed: str, *names: str) -> None:
        """Clients declare all the time, so that is not logged."""

    def give_way(self) -> None:
        self._channel.client.give_way()

    def complete(self, task: Task) -> None:
        self._channel.client.complete(task)

    def wait_for_sync(self) -> None:
        if self._is_answered:
            self._channel.client.wait_for_sync()


# Exchanges


def declare_exchange(channel: Channel, request: methods.ExchangeDeclare) -> Method:
    vhost, name = channel.client.vhost, _one_line(request.exchange)
    if request.passive:
        check_not_default(name)
        vhost.exchange(name)
    else:
        flags = request.durable, request.auto_delete, request.internal
        spec = ExchangeSpec(vhost.name, name, request.type, *flags, request.arguments)
        topology.declare_exchange(_Request(channel, request), spec)
    return methods.ExchangeDeclareOk()


def delete_exchange(channel: Channel, request: methods.ExchangeDelete) -> Method:
    name = _one_line(request.exchange)
    topology.delete_exchange(_Request(channel, request), name, request.if_unused)
    return methods.ExchangeDeleteOk()


# Queues


def declare_queue(channel: Channel, request: methods.QueueDeclare) -> Method:
    vhost, name = channel.client.vhost, _one_line(request.queue)
    # A responder asks in this way whether its caller still waits.
    if name == DIRECT_REPLY or (vhost.name, name) in channel.client.context.callers:
        return methods.QueueDeclareOk(name, 0, 1)
    if name.startswith(DIRECT_REPLY + "."):
        raise Refusal(Reply.NOT_FOUND, f"no {describe('queue', name, vhost.name)}")
    if request.passive:
        queue = vhost.queue(name, channel.client)
        queue.renew()
    else:
        flags = request.durable, request.exclusive, request.auto_delete
        spec = QueueSpec(vhost.name, name, *flags, request.arguments)
        queue = topology.declare_queue(_Request(channel, request), spec)
        channel.client.holds_something |= request.exclusive
    channel.last_queue, channel.has_declared = queue.spec.name, True
    queue.advance()  # the count leaves out what has just expired
    return methods.QueueDeclareOk(queue.spec.name, queue.count, len(queue.consumers.all))


def delete_queue(channel: Channel, request: methods.QueueDelete) -> Method:
    name, actor = queue_name(channel, _one_line(request.queue)), _Request(channel, request)
    count = topology.delete_queue(actor, name, request.if_unused, request.if_empty)
    return methods.QueueDeleteOk(count)


def purge_queue(channel: Channel, request: methods.QueuePurge) -> Method:
    name = queue_name(channel, request.queue)
    return methods.QueuePurgeOk(topology.purge_queue(_Request(channel, request), name))


# Bindings


def bind_queue(channel: Channel, request: methods.QueueBind) -> Method:
    topology.bind(_Request(channel, request), _queue_binding(channel, request))
    return methods.QueueBindOk()


def unbind_queue(channel: Channel, request: methods.QueueUnbind) -> Method:
    topology.unbind(_Request(channel, request), _queue_binding(channel, request))
    return methods.QueueUnbindOk()


def bind_exchange(channel: Channel, request: methods.ExchangeBind) -> Method:
    topology.bind(_Request(channel, request), _exchange_binding(channel, request))
    return methods.ExchangeBindOk()


def unbind_exchange(channel: Channel, request: methods.ExchangeUnbind) -> Method:
    topology.unbind(_Request(channel, request), _exchange_binding(channel, request))
    return methods.ExchangeUnbindOk()


def _queue_binding(
    channel: Channel, request: methods.QueueBind | methods.QueueUnbind
) -> BindingSpec:
    source, name = _one_line(request.exchange), queue_name(channel, _one_line(request.queue))
    key = request.routing_key if request.queue or request.routing_key else name
    return BindingSpec(channel.client.vhost.name, source, name, False, key, request.arguments)


def _exchange_binding(
    channel: Channel, request: methods.ExchangeBind | methods.ExchangeUnbind
) -> BindingSpec:
    source, name = _one_line(request.source), _one_line(request.destination)
    vhost = channel.client.vhost.name
    return BindingSpec(vhost, source, name, True, request.routing_key, request.arguments)
