"""A log that ends early or badly recovers every whole commit, and goes on from there."""

import pytest

from tests.broker.store.driver import Driver, files, logs, write_files

pytestmark = pytest.mark.usefixtures("disk")


@pytest.fixture
def written(path):
    """The head's name, and the queue's content by the size that the head had."""
    with Driver(path) as driver:
        head, states = logs(path)[-1], {0: None}

        def commit():
            assert driver.sync()
            states[head.stat().st_size] = driver.bodies()

        driver.subqueue()
        commit()
        driver.publish(b"one")
        commit()
        driver.publish(b"two", b"")
        commit()
        driver.subqueue().forget(driver.take(driver.subqueue()))
        commit()
    states[head.stat().st_size] = [b"two", b""]
    return head.name, states


def content(driver):
    return driver.bodies() if "q" in driver.queues else None


@pytest.mark.parametrize(
    "ending", [b"", bytes(600), b"\xff" * 600], ids=["nothing", "zeros", "ones"]
)
def test_a_log_cut_at_any_byte(path, written, ending):
    head, states = written
    whole = files(path)
    for size in range(len(whole[head]) + 1):
        data = whole[head][:size] + ending
        # An ending may happen to complete what the cut took.
        end = max(at for at in states if data[:at] == whole[head][:at])
        with Driver(write_files(path, whole | {head: data})) as driver:
            assert content(driver) == states[end], size
            assert driver.publish(b"later")
        with Driver(path) as driver:
            assert driver.bodies() == [*(states[end] or []), b"later"], size
        if end == 0 and data[:16] == whole[head][:16]:
            end = 16  # the file's header
        assert b"".join(file.read_bytes() for file in path.glob("*.cut")) == data[end:], size


def test_the_bytes_cut_off_are_logged(path, written, caplog):
    head, states = written
    with open(path / head, "ab") as file:
        file.write(b"half")
    Driver(path).store.close()
    [kept] = path.glob("*.cut")
    assert caplog.messages == [
        f"{path / head} ends in an incomplete commit at offset {max(states)};"
        f" its 4 bytes are kept in {kept.name}"
    ]


def test_a_body_that_holds_a_log_is_not_taken_for_one(path, written):
    with Driver(path) as driver:
        driver.publish(b"before")
        head = logs(path)[-1]
        start = head.stat().st_size
        driver.publish(head.read_bytes())
        crashed = files(path)
    torn = bytearray(crashed[head.name])
    torn[start : start + 32] = bytes(32)
    with Driver(write_files(path, crashed | {head.name: torn})) as driver:
        assert driver.bodies() == [b"two", b"", b"before"]
