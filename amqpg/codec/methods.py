"""Every method of AMQP 0-9-1 with RabbitMQ's additions, each described once, in wire order."""

from dataclasses import dataclass, field

from amqpg.codec.fields import Bit, Long, LongLong, LongStr, Octet, Short, ShortStr, Table
from amqpg.codec.method import Method


@dataclass
class ConnectionStart(Method, name="connection.start", ids=(10, 10)):
    version_major: Octet = 0
    version_minor: Octet = 0
    server_properties: Table = field(default_factory=dict)
    mechanisms: LongStr = b""
    locales: LongStr = b""


@dataclass
class ConnectionStartOk(Method, name="connection.start-ok", ids=(10, 11)):
    client_properties: Table = field(default_factory=dict)
    mechanism: ShortStr = ""
    response: LongStr = field(default=b"", repr=False)
    locale: ShortStr = ""


@dataclass
class ConnectionSecure(Method, name="connection.secure", ids=(10, 20)):
    challenge: LongStr = b""


@dataclass
class ConnectionSecureOk(Method, name="connection.secure-ok", ids=(10, 21)):
    response: LongStr = field(default=b"", repr=False)


@dataclass
class ConnectionTune(Method, name="connection.tune", ids=(10, 30)):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@dataclass
class ConnectionTuneOk(Method, name="connection.tune-ok", ids=(10, 31)):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


@dataclass
class ConnectionOpen(Method, name="connection.open", ids=(10, 40)):
    virtual_host: ShortStr = ""
    reserved: ShortStr = field(default="", kw_only=True, repr=False)
    reserved_2: Bit = field(default=False, kw_only=True, repr=False)


@dataclass
class ConnectionOpenOk(Method, name="connection.open-ok", ids=(10, 41)):
    reserved: ShortStr = field(default="", kw_only=True, repr=False)


@dataclass
class ConnectionClose(Method, name="connection.close", ids=(10, 50)):
    reply_code: Short = 0
    reply_text: ShortStr = ""
    class_id: Short = 0
    method_id: Short = 0


@dataclass
class ConnectionCloseOk(Method, name="connection.close-ok", ids=(10, 51)):
    pass


@dataclass
class ConnectionBlocked(Method, name="connection.blocked", ids=(10, 60)):
    reason: ShortStr = ""


@dataclass
class ConnectionUnblocked(Method, name="connection.unblocked", ids=(10, 61)):
    pass


@dataclass
class ConnectionUpdateSecret(Method, name="connection.update-secret", ids=(10, 70)):
    new_secret: LongStr = field(default=b"", repr=False)
    reason: ShortStr = ""


@dataclass
class ConnectionUpdateSecretOk(Method, name="connection.update-secret-ok", ids=(10, 71)):
    pass


@dataclass
class ChannelOpen(Method, name="channel.open", ids=(20, 10)):
    reserved: ShortStr = field(default="", kw_only=True, repr=False)


@dataclass
class ChannelOpenOk(Method, name="channel.open-ok", ids=(20, 11)):
    reserved: LongStr = field(default=b"", kw_only=True, repr=False)


@dataclass
class ChannelFlow(Method, name="channel.flow", ids=(20, 20)):
    active: Bit = False


@dataclass
class ChannelFlowOk(Method, name="channel.flow-ok", ids=(20, 21)):
    active: Bit = False


@dataclass
class ChannelClose(Method, name="channel.close", ids=(20, 40)):
    reply_code: Short = 0
    reply_text: ShortStr = ""
    class_id: Short = 0
    method_id: Short = 0


@dataclass
class ChannelCloseOk(Method, name="channel.close-ok", ids=(20, 41)):
    pass


@dataclass
class AccessRequest(Method, name="access.request", ids=(30, 10)):
    """From AMQP 0-8. Some clients still send it, and RabbitMQ grants it unread."""

    realm: ShortStr = "/data"
    exclusive: Bit = False
    passive: Bit = False
    active: Bit = False
    write: Bit = False
    read: Bit = False


@dataclass
class AccessRequestOk(Method, name="access.request-ok", ids=(30, 11)):
    ticket: Short = 0


@dataclass
class ExchangeDeclare(Method, name="exchange.declare", ids=(40, 10)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    exchange: ShortStr = ""
    type: ShortStr = ""
    passive: Bit = False
    durable: Bit = False
    auto_delete: Bit = False
    internal: Bit = False
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class ExchangeDeclareOk(Method, name="exchange.declare-ok", ids=(40, 11)):
    pass


@dataclass
class ExchangeDelete(Method, name="exchange.delete", ids=(40, 20)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    exchange: ShortStr = ""
    if_unused: Bit = False
    no_wait: Bit = False


@dataclass
class ExchangeDeleteOk(Method, name="exchange.delete-ok", ids=(40, 21)):
    pass


@dataclass
class ExchangeBind(Method, name="exchange.bind", ids=(40, 30)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    destination: ShortStr = ""
    source: ShortStr = ""
    routing_key: ShortStr = ""
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class ExchangeBindOk(Method, name="exchange.bind-ok", ids=(40, 31)):
    pass


@dataclass
class ExchangeUnbind(Method, name="exchange.unbind", ids=(40, 40)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    destination: ShortStr = ""
    source: ShortStr = ""
    routing_key: ShortStr = ""
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class ExchangeUnbindOk(Method, name="exchange.unbind-ok", ids=(40, 51)):
    pass


@dataclass
class QueueDeclare(Method, name="queue.declare", ids=(50, 10)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    passive: Bit = False
    durable: Bit = False
    exclusive: Bit = False
    auto_delete: Bit = False
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class QueueDeclareOk(Method, name="queue.declare-ok", ids=(50, 11)):
    queue: ShortStr = ""
    message_count: Long = 0
    consumer_count: Long = 0


@dataclass
class QueueBind(Method, name="queue.bind", ids=(50, 20)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    exchange: ShortStr = ""
    routing_key: ShortStr = ""
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class QueueBindOk(Method, name="queue.bind-ok", ids=(50, 21)):
    pass


@dataclass
class QueueUnbind(Method, name="queue.unbind", ids=(50, 50)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    exchange: ShortStr = ""
    routing_key: ShortStr = ""
    arguments: Table = field(default_factory=dict)


@dataclass
class QueueUnbindOk(Method, name="queue.unbind-ok", ids=(50, 51)):
    pass


@dataclass
class QueuePurge(Method, name="queue.purge", ids=(50, 30)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    no_wait: Bit = False


@dataclass
class QueuePurgeOk(Method, name="queue.purge-ok", ids=(50, 31)):
    message_count: Long = 0


@dataclass
class QueueDelete(Method, name="queue.delete", ids=(50, 40)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    if_unused: Bit = False
    if_empty: Bit = False
    no_wait: Bit = False


@dataclass
class QueueDeleteOk(Method, name="queue.delete-ok", ids=(50, 41)):
    message_count: Long = 0


@dataclass
class BasicQos(Method, name="basic.qos", ids=(60, 10)):
    prefetch_size: Long = 0
    prefetch_count: Short = 0
    global_: Bit = False


@dataclass
class BasicQosOk(Method, name="basic.qos-ok", ids=(60, 11)):
    pass


@dataclass
class BasicConsume(Method, name="basic.consume", ids=(60, 20)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    consumer_tag: ShortStr = ""
    no_local: Bit = False
    no_ack: Bit = False
    exclusive: Bit = False
    no_wait: Bit = False
    arguments: Table = field(default_factory=dict)


@dataclass
class BasicConsumeOk(Method, name="basic.consume-ok", ids=(60, 21)):
    consumer_tag: ShortStr = ""


@dataclass
class BasicCancel(Method, name="basic.cancel", ids=(60, 30)):
    consumer_tag: ShortStr = ""
    no_wait: Bit = False


@dataclass
class BasicCancelOk(Method, name="basic.cancel-ok", ids=(60, 31)):
    consumer_tag: ShortStr = ""


@dataclass
class BasicPublish(Method, name="basic.publish", ids=(60, 40)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    exchange: ShortStr = ""
    routing_key: ShortStr = ""
    mandatory: Bit = False
    immediate: Bit = False


@dataclass
class BasicReturn(Method, name="basic.return", ids=(60, 50)):
    reply_code: Short = 0
    reply_text: ShortStr = ""
    exchange: ShortStr = ""
    routing_key: ShortStr = ""


@dataclass
class BasicDeliver(Method, name="basic.deliver", ids=(60, 60)):
    consumer_tag: ShortStr = ""
    delivery_tag: LongLong = 0
    redelivered: Bit = False
    exchange: ShortStr = ""
    routing_key: ShortStr = ""


@dataclass
class BasicGet(Method, name="basic.get", ids=(60, 70)):
    reserved: Short = field(default=0, kw_only=True, repr=False)
    queue: ShortStr = ""
    no_ack: Bit = False


@dataclass
class BasicGetOk(Method, name="basic.get-ok", ids=(60, 71)):
    delivery_tag: LongLong = 0
    redelivered: Bit = False
    exchange: ShortStr = ""
    routing_key: ShortStr = ""
    message_count: Long = 0


@dataclass
class BasicGetEmpty(Method, name="basic.get-empty", ids=(60, 72)):
    reserved: ShortStr = field(default="", kw_only=True, repr=False)


@dataclass
class BasicAck(Method, name="basic.ack", ids=(60, 80)):
    delivery_tag: LongLong = 0
    multiple: Bit = False


@dataclass
class BasicReject(Method, name="basic.reject", ids=(60, 90)):
    delivery_tag: LongLong = 0
    requeue: Bit = False


@dataclass
class BasicRecoverAsync(Method, name="basic.recover-async", ids=(60, 100)):
    requeue: Bit = False


@dataclass
class BasicRecover(Method, name="basic.recover", ids=(60, 110)):
    requeue: Bit = False


@dataclass
class BasicRecoverOk(Method, name="basic.recover-ok", ids=(60, 111)):
    pass


@dataclass
class BasicNack(Method, name="basic.nack", ids=(60, 120)):
    delivery_tag: LongLong = 0
    multiple: Bit = False
    requeue: Bit = False


@dataclass
class TxSelect(Method, name="tx.select", ids=(90, 10)):
    pass


@dataclass
class TxSelectOk(Method, name="tx.select-ok", ids=(90, 11)):
    pass


@dataclass
class TxCommit(Method, name="tx.commit", ids=(90, 20)):
    pass


@dataclass
class TxCommitOk(Method, name="tx.commit-ok", ids=(90, 21)):
    pass


@dataclass
class TxRollback(Method, name="tx.rollback", ids=(90, 30)):
    pass


@dataclass
class TxRollbackOk(Method, name="tx.rollback-ok", ids=(90, 31)):
    pass


@dataclass
class ConfirmSelect(Method, name="confirm.select", ids=(85, 10)):
    no_wait: Bit = False


@dataclass
class ConfirmSelectOk(Method, name="confirm.select-ok", ids=(85, 11)):
    pass
