"""A message that a consumer has acked needs no write, and its confirm no sync."""

import itertools
import random
import time
import weakref

import gevent
import pytest
from pika.spec import Basic, Tx

from amqpg.broker.store import check, grace, journal
from amqpg.net.hub import Signal
from tests.broker.store.bursts import TO_DEAD, flush
from tests.broker.store.driver import PATIENCE, Driver, files, message, write_files
from tests.broker.store.holding import HeldSync, is_silent
from tests.broker.store.test_power_cuts import assert_recovers
from tests.broker.store.workload import Workload
from tests.support.peer import Peer

# As clients see it


@pytest.mark.parametrize("no_ack", [False, True])
def test_an_ack_confirms_while_the_disk_stands_still(disk, channel, stranger, no_ack):
    stranger.consume("q", no_ack=no_ack)
    with HeldSync(disk):
        for tag in (1, 2, 3):
            channel.peer.write(channel.encode("", "q", "job"))
            delivery = stranger.receive()
            if not no_ack:
                assert is_silent(channel, stranger)
                stranger.ack(delivery.tag)
            assert channel.receive(Basic.Ack).delivery_tag == tag


@pytest.mark.parametrize("end", ["reject", "requeue", "one of two queues", "second only", "tx"])
def test_nothing_less_than_an_ack_of_all_confirms(disk, broker, channel, stranger, end, eventually):
    channel.declare("dead", durable=True)
    channel.declare("work", TO_DEAD, durable=True)
    for queue in ("work", "q") if end == "one of two queues" else ("work",):
        channel.bind(queue, "amq.fanout", "")
    worker = stranger.peer.channel()
    if end == "tx":
        worker.call(Tx.Select())
    with Peer(broker.url) as third, HeldSync(disk):
        onlooker = third.open().channel()
        if end == "second only":
            channel.peer.write(channel.encode("", "q", "first"))
        channel.peer.write(channel.encode("amq.fanout", "", "job"))
        eventually(lambda: onlooker.depth("work") == 1)
        job = worker.get("work")
        if end in ("reject", "requeue"):
            worker.reject(job.tag, requeue=end == "requeue")
        else:
            worker.ack(job.tag)
        if end == "tx":
            worker.publish("", "q", "result")
            worker.send(Tx.Commit())
            eventually(lambda: onlooker.depth("q") == 1)
        else:
            worker.sync()
        assert is_silent(channel, onlooker)
    assert channel.receive(Basic.Ack)


@pytest.mark.parametrize("multiple", [False, True])
def test_a_crash_leaves_a_confirmed_job_or_its_result(
    disk, broker, channel, stranger, tmp_path, multiple
):
    channel.declare("results", durable=True)
    worker, publishing = stranger.peer.channel(), stranger.peer.channel()
    worker.consume("q")
    with Peer(broker.url) as third, HeldSync(disk):
        onlooker = third.open().channel()
        channel.peer.write(channel.encode("", "q", "job"))
        job = worker.receive()
        publishing.publish("", "results", "result")
        worker.ack(job.tag, multiple=multiple)
        worker.sync()
        assert is_silent(channel, onlooker)
    assert channel.receive(Basic.Ack)
    disk.mark("confirm")
    flush(stranger)
    moments = list(itertools.dropwhile(lambda each: each.call != "confirm", disk.moments))
    for moment in moments:
        image = moment.image(lambda: False, lambda: False)
        queues = check(write_files(tmp_path / "after", image)).queues
        assert any(queue.messages for queue in queues), moment.call
    with HeldSync(disk):  # the result is safe by now, so the worker's ack is enough again
        channel.peer.write(channel.encode("", "q", "job"))
        worker.ack(worker.receive().tag, multiple=multiple)
        assert channel.receive(Basic.Ack)


# As the model sees it


def confirm(driver):
    """A signal that is set once all so far is confirmed."""
    confirmed = Signal()
    driver.store.when_safe(lambda safe: safe and confirmed.set())
    return confirmed


def deliver(driver, body):
    driver.subqueue().append(message(body))
    return driver.take(driver.subqueue())


def set_clock_ahead(monkeypatch, seconds):
    monkeypatch.setattr(grace, "monotonic", lambda: time.monotonic() + seconds)


def outrun_the_disk(driver, disk, meanwhile=lambda: None, size=10):
    """Have an ack come before the end of its message's commit."""
    with HeldSync(disk) as held:
        entry = deliver(driver, bytes(size))
        assert held.reached.wait(PATIENCE)
        driver.subqueue().ack(entry)
        assert confirm(driver).wait(PATIENCE)
        meanwhile()
        commits = len(driver.flushes)
    while len(driver.flushes) == commits:
        gevent.sleep(0.001)


@pytest.fixture
def driver(disk, path, monkeypatch):
    monkeypatch.setattr(journal, "_LINGER_SECONDS", 3600)
    disk.watch(path)
    with Driver(path) as driver:
        driver.subqueue()
        assert driver.sync()
        yield driver


@pytest.fixture
def patient(driver, disk, monkeypatch):
    """Its last commit took an hour, and lost to an ack."""
    outrun_the_disk(driver, disk, lambda: set_clock_ahead(monkeypatch, 3600))
    driver.flushes.clear()
    return driver


def test_what_is_acked_before_its_seal_is_not_written(driver, path, tmp_path):
    entries = [deliver(driver, body) for body in (b"<done>", b"<open>", b"<done>", b"<done>")]
    for at in (0, 2, 3):
        driver.subqueue().ack(entries[at])
    assert confirm(driver).wait(PATIENCE)
    crashed = files(path)
    assert b"<done>" not in b"".join(crashed.values())
    with Driver(write_files(tmp_path / "after", crashed)) as after:
        assert after.bodies() == [b"<open>"]


def test_a_seal_waits_for_consumers_that_were_faster_than_the_disk(patient):
    messages = []
    for _ in range(40):
        entry = deliver(patient, bytes(1 << 20))
        messages.append(weakref.ref(entry.message))
        confirmed = confirm(patient)
        gevent.sleep(0.0001)
        assert not confirmed.is_set()
        patient.subqueue().ack(entry)
        assert confirmed.wait(PATIENCE)
        assert not patient.store.congested
    assert not patient.flushes
    assert not any(each() for each in messages[:-1])


def test_it_does_not_wait_for_a_message_that_no_consumer_has(patient):
    patient.subqueue().append(message(b"waiting"))
    assert confirm(patient).wait(PATIENCE)
    deliver(patient, b"and then no longer for any")
    assert confirm(patient).wait(PATIENCE)


def test_it_does_not_keep_a_reply_waiting(patient):
    deliver(patient, b"unacked")
    assert patient.sync()


@pytest.mark.parametrize("with_transient", [False, True])
def test_past_the_budget_publishers_wait_for_acks_or_else_a_commit(patient, with_transient):
    patient.budget.unwritten_limit = 1 << 20
    entry = deliver(patient, bytes(2 << 20))
    assert patient.store.congested
    relieved = Signal()
    if with_transient:  # no ack will free it
        patient.subqueue("idle", durable=False).append(message(bytes(5 << 20)))
    patient.store.when_relieved(lambda _: relieved.set())
    if not with_transient:
        gevent.sleep(0.0001)
        assert not relieved.is_set()
    patient.subqueue().ack(entry)
    assert relieved.wait(PATIENCE)
    assert not patient.store.congested
    assert bool(patient.flushes) == with_transient


def test_it_gives_up_on_a_consumer_that_has_slowed_down(driver, disk, path):
    outrun_the_disk(driver, disk)
    deliver(driver, b"<unacked>")
    assert confirm(driver).wait(PATIENCE)
    assert b"<unacked>" in b"".join(files(path).values())


def test_it_waits_longer_for_what_would_take_longer_to_write(driver, disk, monkeypatch):
    outrun_the_disk(driver, disk, lambda: set_clock_ahead(monkeypatch, 3600), size=1 << 20)
    assert driver.sync()
    outrun_the_disk(driver, disk)  # a quick commit, after which a small message would hardly wait
    driver.flushes.clear()
    entry = deliver(driver, bytes(1 << 20))
    gevent.sleep(0.05)
    driver.subqueue().ack(entry)
    assert confirm(driver).wait(PATIENCE) and driver.sync()
    assert sum(driver.flushes) < 1 << 20


def test_the_count_of_an_unwritten_message_does_not_pass_to_another(driver, path, tmp_path):
    entry = deliver(driver, b"given back")
    entry.returns = 3
    driver.subqueue().put_back(entry)
    driver.subqueue().ack(driver.take(driver.subqueue()))
    assert driver.sync()
    with Driver(write_files(tmp_path / "second", files(path))) as second:
        assert second.publish(b"new")
        crashed = files(tmp_path / "second")
    with Driver(write_files(tmp_path / "third", crashed)) as third:
        assert third.take(third.subqueue()).returns == 0


class BriskWorkload(Workload):
    """Consumers that mostly keep up. `unacked` has the turn of each recorded entry."""

    def __init__(self, driver, seed):
        super().__init__(driver, seed)
        self.unacked = {}

    def turn(self):
        actions = [self.serve, self.serve_fan_out, self.ack_all, self.ack, self.requeue, self.move]
        for action in self.random.choices(actions, [8, 2, 12, 2, 1, 1], k=2):
            action()
        self.history.append(self.state())

    def _append(self, names, persistent, priority):
        body = super()._append(names, persistent, priority)
        for name in names if persistent else ():
            self.unacked[name, body] = len(self.history)
        return body

    def _any_subqueue(self):
        return self.name, *self._subqueue(self.name, 0)

    def serve(self, names="a"):
        self._append(names, self.random.random() < 0.9, 0)
        for self.name in names:
            self.take()
            self.take()

    def serve_fan_out(self):
        self.serve("ab")

    def ack(self):
        if self.taken:
            key = self.random.choice(list(self.taken))
            self.unacked.pop(key, None)
            self.end(key, "ack")

    def ack_all(self):
        while self.taken:
            self.ack()

    def publish(self):
        self.leave_one()


@pytest.mark.parametrize("seed", range(2))
def test_a_power_cut_loses_only_what_was_acked_or_not_confirmed(small, disk, path, tmp_path, seed):
    disk.watch(path)
    disk.note = 0
    early = []

    def on_safe(turn):
        disk.note = max([disk.note, *(at for at in workload.unacked.values() if at <= turn)])
        disk.mark("confirm")
        early.append(driver.store.has_unsynced())

    with Driver(path) as driver:
        workload = BriskWorkload(driver, seed)
        chance = random.Random(seed)
        for turn in itertools.count(1):
            workload.turn()
            driver.store.when_safe(lambda safe, turn=turn: safe and on_safe(turn))
            if chance.random() < 0.15:
                driver.sync()
            gevent.sleep(chance.choice([0, 0, 0.0001]))
            if turn >= 70 and any(early):
                break
    moments = disk.moments
    disk.watch(None)
    assert_recovers(moments, workload.history, tmp_path / "after")
