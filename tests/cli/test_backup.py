import itertools
import json
import shutil
import threading

import pytest

import amqpg
from amqpg.broker import Broker
from amqpg.broker.store import StoreDamaged, StoreError, backup, check
from amqpg.broker.store.directory import Directory, File


@pytest.fixture
def broker(tmp_path):
    """Its segments are small, so that it makes a checkpoint every hundred messages or so."""
    with Broker(tmp_path / "data", port=0, max_store_bytes=2**20) as broker:
        yield broker


@pytest.fixture
def channel(broker):
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("q")
        yield channel


def publish(channel, numbers):
    for number in numbers:
        channel.publish_nowait("", "q", f"{number:1000}")
        if number % 20 == 0:
            channel.wait_for_confirms()
    channel.wait_for_confirms()


def restored(directory):
    copy = shutil.copytree(directory, directory.with_name("restored"))
    with Broker(copy, port=0) as broker:
        numbers = [int(message.body) for message in broker.peek("q")]
    assert not check(copy).damage
    shutil.rmtree(copy)
    return numbers


def test_a_repeat_copies_only_what_is_new(run, broker, channel, tmp_path):
    publish(channel, range(300))
    first = backup.back_up(broker.data_dir, tmp_path / "b")
    publish(channel, [300])
    second = json.loads(run("store", "backup", broker.data_dir, "b", "--json")[0])
    assert (first.copied, second["copied"]) == (first.size, second["size"] - first.size)
    assert second["copied"] < 2000
    assert restored(tmp_path / "b") == list(range(301))


def test_a_busy_store_is_copied_as_of_one_moment(broker, channel, tmp_path, eventually):
    confirmed, stop = [], threading.Event()

    def churn():
        for start in itertools.count(0, 20):
            publish(channel, range(start, start + 20))
            confirmed.append(start + 19)
            for _ in range(20 if start > 200 else 0):
                channel.get("q").ack()
            if stop.is_set():
                return

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for batches in range(5, 50, 8):
            eventually(lambda batches=batches: len(confirmed) > batches)
            before = confirmed[-1]
            backup.back_up(broker.data_dir, tmp_path / "b")
            numbers = restored(tmp_path / "b")
            assert numbers == list(range(numbers[0], numbers[-1] + 1)) and numbers[-1] >= before
    finally:
        stop.set()
        thread.join()


def test_files_that_the_broker_drops_meanwhile_are_still_copied(
    broker, channel, tmp_path, eventually
):
    publish(channel, range(500))
    last_sealed = sorted(broker.data_dir.glob("*.log"))[-2]

    def purge(done, total):
        channel.purge_queue("q")
        eventually(lambda: not last_sealed.exists())

    backup.back_up(broker.data_dir, tmp_path / "b", purge)
    assert restored(tmp_path / "b") == list(range(500))


def test_a_kill_before_any_step_leaves_a_whole_backup(broker, channel, tmp_path, monkeypatch):
    publish(channel, range(150))
    backup.back_up(broker.data_dir, tmp_path / "b")
    publish(channel, range(150, 450))
    broker.stop()
    states = []

    def copying_first(step):
        def copy_and_go_on(*arguments):
            states.append(shutil.copytree(tmp_path / "b", tmp_path / f"killed{len(states)}"))
            step(*arguments)

        return copy_and_go_on

    with monkeypatch.context() as patches:
        for kind, step in (File, "write"), (Directory, "rename"), (Directory, "remove"):
            patches.setattr(kind, step, copying_first(getattr(kind, step)))
        backup.back_up(broker.data_dir, tmp_path / "b")
    assert len(states) > 5
    for state in states:
        numbers = restored(state)
        assert numbers == list(range(max(150, len(numbers))))
    backup.back_up(broker.data_dir, states[3])
    assert restored(states[3]) == restored(tmp_path / "b") == list(range(450))


def test_damage_does_not_replace_a_good_backup(broker, channel, tmp_path):
    publish(channel, range(5))
    backup.back_up(broker.data_dir, tmp_path / "b")
    publish(channel, range(5, 300))
    with open(min(broker.data_dir.glob("*.log")), "r+b") as file:
        file.seek(20_000)
        file.write(b"damage")
    with pytest.raises(StoreDamaged, match="the last backup is kept"):
        backup.back_up(broker.data_dir, tmp_path / "b")
    assert restored(tmp_path / "b") == list(range(5))


def test_it_never_overwrites_what_a_broker_has_used(broker, tmp_path):
    backup.back_up(broker.data_dir, tmp_path / "b")
    with Broker(tmp_path / "b", port=0):
        pass
    with pytest.raises(StoreError, match="neither empty nor a backup"):
        backup.back_up(broker.data_dir, tmp_path / "b")
