"""Fuzzes the parser, the handshake and an open connection. It needs atheris, and is not a test.

    python -m tests.fuzz CORPUS_DIR -max_total_time=120

The broker runs in this process, on loopback. A finding is any error that it logs or lets escape,
and any connection that it keeps after the client has hung up.
"""

from gevent import monkey

monkey.patch_all()

import contextlib
import itertools
import logging
import random
import socket
import sys
from pathlib import Path

import atheris
import gevent

with atheris.instrument_imports(include=["amqpg"]):
    from amqpg.broker import Broker
    from amqpg.codec import frames, methods
    from amqpg.codec.method import decode_method
    from amqpg.codec.properties import Properties, decode_header, encode_header
    from amqpg.errors import DecodeError

ARGUMENTS = {"x-dead-letter-exchange": "amq.topic", "x-max-length": 1, "x-max-priority": 2}
HEADERS = {"CC": ["q"], "x-death": [{"queue": "q", "reason": "expired", "count": 1}], "f": 0.5}
PUBLISH = methods.BasicPublish(routing_key="q").frame(1) + frames.encode_content(
    1, encode_header(1, Properties(headers=HEADERS, expiration="9", priority=1)), b"a", 4096
)
HANDSHAKE = [
    frames.PROTOCOL_HEADER,
    methods.ConnectionStartOk({"capabilities": {}}, "PLAIN", b"\0guest\0guest", "").frame(0),
    methods.ConnectionTuneOk(9, 4096, 0).frame(0),
    methods.ConnectionOpen("/").frame(0) + methods.ChannelOpen().frame(1),
]
SESSION = [
    methods.QueueDeclare(queue="q", arguments=ARGUMENTS).frame(1),
    methods.QueueBind(queue="q", exchange="amq.topic", routing_key="#.*").frame(1),
    PUBLISH * 2,
    methods.BasicConsume(queue="q").frame(1),
    methods.BasicNack(1).frame(1),
]


def parse(data):
    parser = frames.FrameParser(4096)
    with contextlib.suppress(DecodeError):
        parser.feed(data)
        while parser.advance():
            if parser.kind == frames.METHOD:
                decode_method(parser.payload).encode()
            elif parser.kind == frames.HEADER:
                encode_header(*decode_header(parser.payload))


def converse(data):
    if next(conversations) % 50 == 0:  # forget the queues that earlier inputs left
        broker.restart()
    with (
        socket.create_connection(("127.0.0.1", broker.port), timeout=5) as client,
        contextlib.suppress(ConnectionError),
    ):
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        while client.recv(65536):
            pass


def try_input(data):
    """The first byte says how much of a correct handshake comes before the rest."""
    if data:
        parse(data[1:])
        converse(b"".join(HANDSHAKE[: data[0] % (len(HANDSHAKE) + 1)]) + data[1:])
        assert not errors.records, errors.format(errors.records[0])


def mutate(data, max_size, seed):
    """Mostly change one frame and mend its size, since a broken frame ends the conversation."""
    chance = random.Random(seed)
    parser, found = frames.FrameParser(max_size), []
    parser.feed(data[1:])
    with contextlib.suppress(DecodeError):
        while parser.advance():
            found.append([parser.kind, parser.channel, parser.payload])
    if not found or chance.random() < 0.2:
        return atheris.Mutate(data, max_size)
    victim = chance.choice(found)
    if chance.random() < 0.3:
        found.insert(chance.randrange(len(found)), victim)
    else:
        victim[2] = atheris.Mutate(victim[2], len(victim[2]) + chance.choice([1, 1, 30]))
    return b"".join([data[:1], *(frames.encode_frame(*frame) for frame in found)])[:max_size]


class Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(record)


if __name__ == "__main__":
    broker, conversations, errors = Broker.in_memory(port=0), itertools.count(), Errors()
    logging.getLogger().addHandler(errors)
    gevent.get_hub().SYSTEM_ERROR = (BaseException,)  # so that no greenlet dies unnoticed
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for done in range(len(HANDSHAKE) + 1):
        (corpus / f"seed-{done}").write_bytes(
            b"".join([bytes([done]), *HANDSHAKE[done:], *SESSION])
        )
    atheris.Setup(sys.argv, try_input, custom_mutator=mutate)
    atheris.Fuzz()
