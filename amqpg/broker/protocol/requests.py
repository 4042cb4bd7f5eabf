"""Which function answers which method on a channel; and the methods that set a channel's mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol import consuming, declaring
from amqpg.broker.protocol.confirms import Confirms
from amqpg.broker.protocol.transaction import Transaction
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.protocol.channel import Channel


def answer(channel: Channel, method: Method) -> Method | None:
    """Carry out a request, and return its reply, unless it has none or has sent it already."""
    handler = _HANDLERS.get(type(method))
    if handler is None:
        raise Refusal(Reply.COMMAND_INVALID, f"unexpected method '{method.NAME}' on a channel")
    return handler(channel, method)


def _reopen(channel: Channel, request: methods.ChannelOpen) -> None:
    raise Refusal(Reply.CHANNEL_ERROR, "second 'channel.open' seen")


def _grant_access(channel: Channel, request: methods.AccessRequest) -> Method:
    return methods.AccessRequestOk(1)


def _flow(channel: Channel, request: methods.ChannelFlow) -> Method:
    if not request.active:
        raise Refusal(Reply.NOT_IMPLEMENTED, "active=false")
    return methods.ChannelFlowOk(True)


def _select_confirms(channel: Channel, request: methods.ConfirmSelect) -> Method:
    publisher = channel.publisher
    if publisher.transaction is not None:
        raise Refusal(Reply.PRECONDITION_FAILED, "cannot switch from tx to confirm mode")
    if publisher.confirms is None:
        publisher.confirms = Confirms(channel.client, channel.number, channel.traffic)
    return methods.ConfirmSelectOk()


def _select_transactions(channel: Channel, request: methods.TxSelect) -> Method:
    publisher, deliveries = channel.publisher, channel.deliveries
    if publisher.confirms is not None:
        raise Refusal(Reply.PRECONDITION_FAILED, "cannot switch from confirm to tx mode")
    if publisher.transaction is None:
        transaction = Transaction(channel.client, publisher, deliveries)
        publisher.transaction = deliveries.transaction = transaction
    return methods.TxSelectOk()


def _commit(channel: Channel, request: methods.TxCommit) -> Method:
    _transaction(channel).commit()
    return methods.TxCommitOk()


def _roll_back(channel: Channel, request: methods.TxRollback) -> Method:
    _transaction(channel).roll_back()
    return methods.TxRollbackOk()


def _transaction(channel: Channel) -> Transaction:
    transaction = channel.publisher.transaction
    if transaction is None:
        raise Refusal(Reply.PRECONDITION_FAILED, "channel is not transactional")
    return transaction


_HANDLERS: dict[type[Method], Callable[[Channel, Any], Method | None]] = {
    methods.ChannelOpen: _reopen,
    methods.AccessRequest: _grant_access,
    methods.ChannelFlow: _flow,
    methods.ConfirmSelect: _select_confirms,
    methods.TxSelect: _select_transactions,
    methods.TxCommit: _commit,
    methods.TxRollback: _roll_back,
    methods.ExchangeDeclare: declaring.declare_exchange,
    methods.ExchangeDelete: declaring.delete_exchange,
    methods.ExchangeBind: declaring.bind_exchange,
    methods.ExchangeUnbind: declaring.unbind_exchange,
    methods.QueueDeclare: declaring.declare_queue,
    methods.QueueDelete: declaring.delete_queue,
    methods.QueuePurge: declaring.purge_queue,
    methods.QueueBind: declaring.bind_queue,
    methods.QueueUnbind: declaring.unbind_queue,
    methods.BasicQos: consuming.set_prefetch,
    methods.BasicConsume: consuming.consume,
    methods.BasicCancel: consuming.cancel,
    methods.BasicCancelOk: consuming.ignore,
    methods.BasicGet: consuming.get,
    methods.BasicNack: consuming.nack,
    methods.BasicReject: consuming.reject,
    methods.BasicRecover: consuming.recover,
    methods.BasicRecoverAsync: consuming.recover,
}
