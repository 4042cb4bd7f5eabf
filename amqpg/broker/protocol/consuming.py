"""The basic methods that consumers send. Acks take a shorter way, in `channel`."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING

from amqpg.broker.model.arguments import Arguments, wrong_queue_type
from amqpg.broker.model.events import Kind
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.declaring import queue_name
from amqpg.broker.protocol.deliveries import WireConsumer
from amqpg.broker.protocol.direct_reply import DirectReply
from amqpg.broker.protocol.header_summary import DIRECT_REPLY
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.protocol.channel import Channel


def set_prefetch(channel: Channel, request: methods.BasicQos) -> None:
    if request.prefetch_size:
        raise Refusal(Reply.NOT_IMPLEMENTED, f"prefetch_size!=0 ({request.prefetch_size})")
    deliveries, count = channel.deliveries, request.prefetch_count
    if request.global_ or _is_from_celery(channel, count):
        deliveries.shared_prefetch = count
    else:
        deliveries.shared_prefetch, deliveries.prefetch = 0, count
    channel.global_qos = request.global_ and count > 0
    channel.send(methods.BasicQosOk())
    deliveries.wake_all()


def _is_from_celery(channel: Channel, count: int) -> bool:
    """Whether a prefetch without the `global` flag is meant for the whole channel.

    That is its meaning in the specification, and Celery expects it of any broker not named
    RabbitMQ. Others that use Celery's library expect RabbitMQ's meaning. Celery asks once, and
    then declares its queues. They declare first, as kombu's Consumer does, or ask again.
    """
    deliveries = channel.deliveries
    if deliveries.shared_prefetch:
        per_consumer = count == deliveries.shared_prefetch and not deliveries.consumers
    else:
        per_consumer = channel.has_declared or deliveries.prefetch > 0
    return channel.client.product == "py-amqp" and not per_consumer and not channel.global_qos


def consume(channel: Channel, request: methods.BasicConsume) -> Method | None:
    deliveries = channel.deliveries
    tag = request.consumer_tag or f"amq.ctag-{secrets.token_urlsafe(16)}"
    channel.client.holds_something, channel.has_declared = True, False
    replies = deliveries.direct_reply
    if tag in deliveries.consumers or (replies is not None and replies.tag == tag):
        raise Refusal(Reply.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
    if request.queue == DIRECT_REPLY:
        if replies is not None:
            raise Refusal(Reply.PRECONDITION_FAILED, "reply consumer already set")
        if not request.no_ack:
            raise Refusal(Reply.PRECONDITION_FAILED, "reply consumer cannot acknowledge")
        DirectReply(channel.publisher, deliveries, tag)
        return methods.BasicConsumeOk(tag)

    queue = _readable_queue(channel, request.queue)
    exclusive = request.exclusive and not queue.options.quorum  # RabbitMQ's ignore the flag
    if "x-stream-offset" in request.arguments:
        raise wrong_queue_type("x-stream-offset", str(queue), queue.options.quorum)
    consumer = WireConsumer(deliveries, queue, tag, request.no_ack, exclusive)
    consumer.priority = Arguments(request.arguments, str(queue)).typed("x-priority", int) or 0
    consumer.arguments = request.arguments or None
    deliveries.add(consumer)
    if not request.no_wait:
        channel.send(methods.BasicConsumeOk(tag))
    queue.advance()
    return None


def cancel(channel: Channel, request: methods.BasicCancel) -> Method:
    deliveries, tag = channel.deliveries, request.consumer_tag
    if tag in deliveries.consumers:
        deliveries.cancel(deliveries.consumers[tag])
    elif deliveries.direct_reply is not None and deliveries.direct_reply.tag == tag:
        deliveries.direct_reply.cancel()
    return methods.BasicCancelOk(tag)


def ignore(channel: Channel, request: Method) -> None:
    """Some clients answer the broker's own basic.cancel, which asks for no answer."""


def get(channel: Channel, request: methods.BasicGet) -> Method | None:
    queue = _readable_queue(channel, request.queue)
    queue.getters += 1
    try:
        _wait_for_front(channel, queue)
        entry = None if channel.client.transport.error else queue.get()  # it would go nowhere
        if entry is None:
            channel.traffic.count_empty_get(queue.traffic)
            return methods.BasicGetEmpty()
        channel.client.holds_something |= not request.no_ack
        channel.deliveries.answer_get(queue, entry, request.no_ack)
        return None
    finally:
        queue.getters -= 1
        queue.advance()


def _wait_for_front(channel: Channel, queue: Queue) -> None:
    queue.advance()
    while queue.is_busy():
        if failure := channel.client.services.store.failure:
            raise Refusal(Reply.INTERNAL_ERROR, f"cannot read {queue} from the disk: {failure}")
        channel.client.wait_for_queue(queue, lambda: not queue.is_busy())
        channel.check_still_open()


def _readable_queue(channel: Channel, given: str) -> Queue:
    name = queue_name(channel, given)
    channel.permit("read", "queue", name)
    return channel.client.vhost.queue(name, channel.client)


def nack(channel: Channel, request: methods.BasicNack) -> None:
    tag, multiple = request.delivery_tag, request.multiple
    channel.deliveries.settle(tag, multiple, Kind.MESSAGE_NACKED, request.requeue)


def reject(channel: Channel, request: methods.BasicReject) -> None:
    channel.deliveries.settle(request.delivery_tag, False, Kind.MESSAGE_REJECTED, request.requeue)


def recover(channel: Channel, request: methods.BasicRecover | methods.BasicRecoverAsync) -> None:
    if not request.requeue:
        raise Refusal(Reply.NOT_IMPLEMENTED, "requeue=false")
    if isinstance(request, methods.BasicRecover):
        channel.send(methods.BasicRecoverOk())
    channel.deliveries.requeue_all()
