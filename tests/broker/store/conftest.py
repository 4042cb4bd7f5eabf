import pytest

from amqpg.broker import Broker
from amqpg.broker.model import budget, scheduler, timers
from amqpg.broker.store import directory, paging, recording, space, steps
from tests.broker.store.volatile import VolatileDisk
from tests.support.peer import Peer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def small(monkeypatch):
    """Sizes at which a few kilobytes are enough to page, checkpoint and compact."""
    monkeypatch.setattr(space, "SEGMENT_SIZE", 2048)
    monkeypatch.setattr(paging, "SUBQUEUE_MEMORY", 2048)
    monkeypatch.setattr(paging, "BUSY_MEMORY", 1024)
    monkeypatch.setattr(budget, "MOST_CACHE", 8192)


@pytest.fixture
def disk(monkeypatch):
    """The store's system calls go through this, and no sync reaches the real disk."""
    disk = VolatileDisk()
    monkeypatch.setattr(directory, "os", disk)
    monkeypatch.setattr(directory, "fcntl", disk.fcntl)
    return disk


@pytest.fixture
def thin_slices(monkeypatch):
    """All work gives way as often as it can."""
    for module in (scheduler, steps, timers):
        monkeypatch.setattr(module, "SLICE_SECONDS", -1.0)
    monkeypatch.setattr(recording, "STEP", 3)


@pytest.fixture
def broker(disk, path):
    disk.watch(path)
    with Broker(path, port=0) as broker:
        yield broker


@pytest.fixture
def channel(broker):
    with Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        channel.declare("q", durable=True)
        yield channel


@pytest.fixture
def stranger(broker):
    with Peer(broker.url) as peer:
        yield peer.open().channel(confirm=True)
