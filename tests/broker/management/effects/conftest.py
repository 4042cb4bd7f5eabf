import contextlib

import pytest

from tests.support.peer import Peer


@pytest.fixture
def vhost(api):
    return api.vhost


@pytest.fixture
def dial(server, api):
    """Makes a `Peer` that has sent nothing yet."""
    with contextlib.ExitStack() as peers:
        yield lambda: peers.enter_context(Peer(server.url))


@pytest.fixture
def peer(dial, vhost):
    return dial().open(vhost)


@pytest.fixture
def channel(peer):
    """In confirm mode, so a message is in its queues when `publish` returns."""
    return peer.channel(confirm=True)
