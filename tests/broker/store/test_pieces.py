"""The store handles a segment, a commit and a compaction a piece at a time, however large."""

import contextlib
import random
import tracemalloc

import pytest

from amqpg.broker.store import check, repair
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.framing import FILE_HEADER, PIECE_SIZE
from amqpg.broker.store.window import Window
from tests.broker.store.driver import Driver, logs

#: One commit of 12 MB.
BODIES = [bytes([number]) * 100_000 for number in range(120)]


@contextlib.contextmanager
def within(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.fixture
def crashed(path):
    """Its last commit is the large one."""
    with Driver(path) as driver:
        driver.publish(*BODIES)
        (head,) = logs(path)
        content = head.read_bytes()
    head.write_bytes(content)
    return head


def test_writing_does_not_copy_large_bodies(path):
    with Driver(path) as driver, within(3_000_000):
        assert driver.publish(*BODIES)


def test_recovery_holds_neither_a_segment_nor_its_last_commit(path, crashed):
    with within(3_000_000), Driver(path):
        pass
    with Driver(path) as driver:
        assert driver.bodies() == BODIES


def test_a_large_torn_commit_is_set_aside_whole(path, crashed):
    torn = crashed.read_bytes()[:-1000]
    crashed.write_bytes(torn)
    with within(3_000_000), Driver(path):
        pass
    (cut,) = path.glob("*.cut")
    assert cut.read_bytes() == torn[len(FILE_HEADER) :]


def test_a_compaction_does_not_hold_what_it_copies(path, crashed, tmp_path):
    with within(5_000_000):
        repair(path, tmp_path / "new")  # which compacts every segment
    assert check(tmp_path / "new").damage == []
    with Driver(tmp_path / "new") as driver:
        assert driver.bodies() == BODIES


def test_a_window_is_sliced_and_searched_like_the_bytes(tmp_path):
    dice = random.Random(0)
    content = dice.randbytes(2 * PIECE_SIZE + 100)
    (tmp_path / "file").write_bytes(content)
    with contextlib.closing(Directory(tmp_path)) as directory, directory.opened("file") as file:
        window = Window(file, len(content))
        for _ in range(300):
            start = dice.randrange(len(content) + 1000)
            stop = start + dice.choice([0, 1, 20_000, PIECE_SIZE + 1])
            assert window[start:stop] == content[start:stop]
        for at in [0, *range(PIECE_SIZE - 9, PIECE_SIZE + 2), len(content) - 8]:
            assert window.find(content[at : at + 8], 0) == at
            assert window.find(content[at : at + 8], at + 1) == -1
