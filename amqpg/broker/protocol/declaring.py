"""The exchange and queue methods. An answer about something durable waits until it is on disk."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING

from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.model.vhost import check_not_default, check_not_reserved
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


def _sync(channel: Channel, request: Method, durable: bool) -> None:
    if durable and not getattr(request, "no_wait", False):
        channel.client.wait_for_sync()


def _sync_absence(channel: Channel, request: Method) -> None:
    """What is not there may have been deleted a moment ago, by a commit not yet synced."""
    _sync(channel, request, channel.client.services.store.failure is None)


def _finish_unbinding(channel: Channel) -> None:
    """So that auto-delete exchanges which lose their last binding are gone before the answer."""
    while channel.client.vhost.unbind_deleted():
        channel.client.give_way()


# Exchanges


def declare_exchange(channel: Channel, request: methods.ExchangeDeclare) -> Method:
    vhost, name = channel.client.vhost, _one_line(request.exchange)
    check_not_default(name)
    if request.passive:
        vhost.exchange(name)
        return methods.ExchangeDeclareOk()
    channel.permit("configure", "exchange", name)
    if isinstance(alternate := request.arguments.get("alternate-exchange"), str):
        channel.permit("read", "exchange", name)
        channel.permit("write", "exchange", alternate)
    flags = request.durable, request.auto_delete, request.internal
    vhost.declare_exchange(ExchangeSpec(vhost.name, name, request.type, *flags, request.arguments))
    _sync(channel, request, request.durable)
    return methods.ExchangeDeclareOk()


def delete_exchange(channel: Channel, request: methods.ExchangeDelete) -> Method:
    name = _one_line(request.exchange)
    channel.permit("configure", "exchange", name)
    exchange = channel.client.vhost.delete_exchange(name, request.if_unused)
    _finish_unbinding(channel)
    if exchange is None:
        _sync_absence(channel, request)
    else:
        _sync(channel, request, exchange.spec.durable)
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
        check_not_reserved("queue", name)
        name = name or f"amq.gen-{secrets.token_urlsafe(16)}"
        channel.permit("configure", "queue", name)
        if isinstance(dead := request.arguments.get("x-dead-letter-exchange"), str):
            channel.permit("read", "queue", name)
            channel.permit("write", "exchange", dead)
        flags = request.durable, request.exclusive, request.auto_delete
        spec = QueueSpec(vhost.name, name, *flags, request.arguments)
        queue = vhost.declare_queue(spec, channel.client)
        channel.client.holds_something |= request.exclusive
        _sync(channel, request, queue.survives_restart)
    channel.last_queue = queue.spec.name
    queue.advance()  # the count leaves out what has just expired
    return methods.QueueDeclareOk(queue.spec.name, queue.count, len(queue.consumers.all))


def delete_queue(channel: Channel, request: methods.QueueDelete) -> Method:
    vhost, name = channel.client.vhost, queue_name(channel, _one_line(request.queue))
    channel.permit("configure", "queue", name)
    if name not in vhost.queues:
        _sync_absence(channel, request)
        return methods.QueueDeleteOk(0)
    queue = vhost.queue(name, channel.client)
    count = queue.count
    if request.if_empty and count:
        raise Refusal(Reply.PRECONDITION_FAILED, f"{queue} not empty")
    if request.if_unused and queue.consumers.all:
        raise Refusal(Reply.PRECONDITION_FAILED, f"{queue} in use")
    vhost.remove_queue(queue)
    _finish_unbinding(channel)
    _sync(channel, request, queue.survives_restart)
    return methods.QueueDeleteOk(count)


def purge_queue(channel: Channel, request: methods.QueuePurge) -> Method:
    name = queue_name(channel, request.queue)
    channel.permit("read", "queue", name)
    queue = channel.client.vhost.queue(name, channel.client)
    count = queue.count
    channel.client.complete(queue.purge())
    _sync(channel, request, queue.survives_restart)
    return methods.QueuePurgeOk(count)


# Bindings


def bind_queue(channel: Channel, request: methods.QueueBind) -> Method:
    _bind(channel, request, _queue_binding(channel, request))
    return methods.QueueBindOk()


def unbind_queue(channel: Channel, request: methods.QueueUnbind) -> Method:
    _unbind(channel, request, _queue_binding(channel, request))
    return methods.QueueUnbindOk()


def bind_exchange(channel: Channel, request: methods.ExchangeBind) -> Method:
    _bind(channel, request, _exchange_binding(channel, request))
    return methods.ExchangeBindOk()


def unbind_exchange(channel: Channel, request: methods.ExchangeUnbind) -> Method:
    _unbind(channel, request, _exchange_binding(channel, request))
    return methods.ExchangeUnbindOk()


def _queue_binding(
    channel: Channel, request: methods.QueueBind | methods.QueueUnbind
) -> BindingSpec:
    source, name = _one_line(request.exchange), queue_name(channel, _one_line(request.queue))
    key = request.routing_key if request.queue or request.routing_key else name
    channel.permit("write", "queue", name)
    channel.permit("read", "exchange", source)
    return BindingSpec(channel.client.vhost.name, source, name, False, key, request.arguments)


def _exchange_binding(
    channel: Channel, request: methods.ExchangeBind | methods.ExchangeUnbind
) -> BindingSpec:
    source, name = _one_line(request.source), _one_line(request.destination)
    channel.permit("write", "exchange", name)
    channel.permit("read", "exchange", source)
    vhost = channel.client.vhost.name
    return BindingSpec(vhost, source, name, True, request.routing_key, request.arguments)


def _bind(channel: Channel, request: Method, spec: BindingSpec) -> None:
    _sync(channel, request, channel.client.vhost.bind(spec, channel.client).survives_restart)


def _unbind(channel: Channel, request: Method, spec: BindingSpec) -> None:
    binding = channel.client.vhost.unbind(spec, channel.client)
    _finish_unbinding(channel)
    if binding is None:
        _sync_absence(channel, request)
    else:
        _sync(channel, request, binding.survives_restart)
