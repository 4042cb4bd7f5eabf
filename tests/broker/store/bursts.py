"""Publishing and declaring without a round trip for each."""

from pika.spec import Basic, Queue

from tests.support.peer import method_frame

TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def numbered(count, size=0):
    return [str(number).ljust(size) for number in range(count)]


def burst(channel, key, bodies, exchange="", **properties):
    """Return once the broker has taken them all."""
    channel.peer.write(b"".join(channel.encode(exchange, key, b, **properties) for b in bodies))
    channel.sync()


def flush(channel):
    """Return once all so far is on the disk."""
    channel.delete(channel.declare("flush", durable=True))


def subscribe(channel, names, arguments=None):
    """Declare these queues, bound to amq.fanout."""
    for name in names:
        declare = Queue.Declare(queue=name, durable=True, nowait=True, arguments=arguments)
        bind = Queue.Bind(queue=name, exchange="amq.fanout", nowait=True)
        channel.peer.write(b"".join(method_frame(channel.number, m) for m in (declare, bind)))
    channel.sync()


def take_all(channel, queue, count):
    """Consume that many without acks, and leave."""
    tag = channel.consume(queue, no_ack=True)
    texts = [channel.receive(Basic.Deliver).text for _ in range(count)]
    channel.cancel(tag)
    return texts
