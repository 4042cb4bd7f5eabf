"""What a test expects of the broker's answer."""

import contextlib

import pytest
from pika.spec import Exchange, Queue

from tests.support.peer import ChannelClosed, ConnectionClosed

_NAMES = {
    320: "CONNECTION_FORCED",
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
    501: "FRAME_ERROR",
    503: "COMMAND_INVALID",
    504: "CHANNEL_ERROR",
    505: "UNEXPECTED_FRAME",
    506: "RESOURCE_ERROR",
    530: "NOT_ALLOWED",
    540: "NOT_IMPLEMENTED",
    541: "INTERNAL_ERROR",
}


def closes_channel(code, text="..."):
    """The whole reply text must match, unless `text` ends in "..."."""
    return _closes(ChannelClosed, code, text)


def closes_connection(code, text="..."):
    return _closes(ConnectionClosed, code, text)


@contextlib.contextmanager
def _closes(scope, code, text):
    with pytest.raises(scope) as caught:
        yield caught
    expected, received = f"{_NAMES[code]} - {text}", caught.value.text
    if expected.endswith("..."):
        expected = expected.removesuffix("...")
        received = received[: len(expected)]
    assert (caught.value.code, received) == (code, expected), caught.value.text


def queue_exists(peer, queue):
    return _exists(peer, Queue.Declare(queue=queue, passive=True))


def exchange_exists(peer, exchange):
    return _exists(peer, Exchange.Declare(exchange=exchange, passive=True))


def _exists(peer, declare):
    channel = peer.channel()
    try:
        channel.call(declare)
    except ChannelClosed as closed:
        return closed.code != 404
    channel.close()
    return True
