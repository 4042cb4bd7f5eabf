"""Cut the power, or fail a call, at every step of commit, checkpoint, compaction and recovery."""

import errno
import itertools
import random

import gevent
import pytest

from amqpg.broker.store import StoreError, worker
from tests.broker.store.driver import Driver, logs, write_files
from tests.broker.store.workload import Workload, recovered_state

pytestmark = pytest.mark.usefixtures("small")

STEPS = [
    *itertools.product(["create", "write", "sync"], ["log", "manifest", "compacted"]),
    ("rename", "manifest"),
    ("sync", "directory"),
    ("unlink", "log"),
]


def run(disk, path, seed, enough):
    """Return the workload, and the moments, each noting how many turns had been confirmed."""
    disk.watch(path)
    disk.note = 0

    def confirm(turn):
        def answer(synced):
            if synced:
                disk.note = turn
                disk.mark("confirm")

        return answer

    with Driver(path) as driver:
        workload = Workload(driver, seed)
        while not enough(workload):
            workload.turn()
            driver.store.when_synced(confirm(len(workload.history) - 1))
            if workload.random.random() < 0.6:
                driver.sync()
            else:
                gevent.sleep(0)  # the next turn comes while this one is being written
        # A shortage that lasts until the store closes is a failure, so let this one pass.
        while not driver.sync() and not driver.store.failure:
            pass
    disk.mark("closed")
    workload.steps, workload.failure = disk.steps, driver.store.failure
    moments = disk.moments
    disk.watch(None)
    return workload, moments


def has_compacted(times):
    return lambda workload: workload.driver.store.stats()["compactions"] >= times


def assert_recovers(moments, history, scratch):
    seen = set()
    for moment in moments:
        for image in moment.images(random.Random(len(seen))):
            key = moment.note, *sorted(image.items())
            if key not in seen:
                seen.add(key)
                with Driver(write_files(scratch, image)) as driver:
                    assert recovered_state(driver) in history[moment.note :], moment.call


@pytest.mark.parametrize("seed", range(2))
def test_every_confirmed_turn_survives_and_no_turn_is_split(disk, path, tmp_path, seed):
    workload, moments = run(disk, path, seed, has_compacted(3))
    assert workload.steps - {("unlink", "compacted")} == set(STEPS)
    assert_recovers(moments, workload.history, tmp_path / "after")


def test_a_power_cut_during_recovery_loses_nothing(disk, path, tmp_path):
    workload, _ = run(disk, path, 7, has_compacted(1))
    with open(logs(path)[-1], "ab") as head:
        head.write(b"a torn commit")
    disk.watch(path)
    Driver(path).store.close()
    moments = disk.moments
    disk.watch(None)
    assert any("truncate" in moment.call for moment in moments)
    for moment in moments:
        for image in moment.images(random.Random(0)):
            with Driver(write_files(tmp_path / "after", image)) as driver:
                assert recovered_state(driver) == workload.history[-1], moment.call
            [kept] = (tmp_path / "after").glob("*.cut")
            assert kept.read_bytes() == b"a torn commit"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
@pytest.mark.parametrize(("call", "role"), STEPS)
def test_a_call_that_fails_never_leads_to_a_false_confirm(
    disk, tmp_path, monkeypatch, call, role, code
):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0)

    def enough(workload):
        """Some turns after the fault."""
        return disk.failed and next(turns_since) == 8

    # The first few calls are those of the start. A checkpoint syncs the directory twice.
    for after in range(1 if role == "compacted" else 4):
        disk.fail(call, role, code, after=after)
        turns_since = itertools.count()
        try:
            workload, moments = run(disk, write_files(tmp_path / "data", {}), after, enough)
            history = workload.history
        except StoreError:
            disk.mark("refused to start")
            history, moments = [({}, set(), set())], disk.moments
            disk.watch(None)
        else:
            survivable = code == errno.ENOSPC and call != "sync"
            assert (workload.failure is None) == survivable
        assert disk.failed
        assert_recovers(moments[-1:], history, tmp_path / "after")


def test_a_commit_whose_sync_failed_is_written_again_by_the_next_start(disk, path, tmp_path):
    """The next start finds it in the page cache, and so must make it true."""
    disk.watch(path)
    with Driver(path) as driver:
        assert driver.publish(b"first")
        disk.fail("sync", "log", errno.EIO)
        assert not driver.publish(b"second")
    with Driver(path) as driver:
        assert driver.publish(b"third")
    disk.mark("the end")
    image = disk.moments[-1].image(lambda: False, lambda: False)
    disk.watch(None)
    with Driver(write_files(tmp_path / "after", image)) as driver:
        assert driver.bodies() == [b"first", b"second", b"third"]


def test_a_new_directory_is_synced_into_its_parents(disk, tmp_path):
    path = tmp_path / "new" / "data"
    disk.watch(path)
    Driver(path).store.close()
    assert disk.calls[:2] == [("sync", tmp_path), ("sync", tmp_path / "new")]
