"""Drives a store as the broker's model does."""

from amqpg.broker.model.budget import Budget
from amqpg.broker.model.message import NO_TTL, Message
from amqpg.broker.model.storage import QueueSpec
from amqpg.broker.store import open_store
from amqpg.net.hub import IOHub, Signal

PATIENCE = 60


def message(body, persistent=True, priority=0):
    return Message(b"\x00\x01q", b"header", body, persistent, priority, NO_TTL, 1_000)


def peek(subqueue):
    """The front if it can be delivered now. Otherwise this begins to read it."""
    entry = subqueue.front()
    if entry is not None and entry.message is not None:
        return entry
    if subqueue.count:
        subqueue.load()
    return None


def purge(subqueue):
    for entry in subqueue.purge():
        subqueue.forget(entry)


def logs(path):
    return sorted(path.glob("*.log"))


def disk_use(path):
    total = 0
    for file in path.iterdir():
        try:
            total += file.stat().st_size
        except FileNotFoundError:
            pass
    return total


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def write_files(path, contents):
    path.mkdir(exist_ok=True)
    for file in path.iterdir():
        file.unlink()
    for name, data in contents.items():
        (path / name).write_bytes(data)
    return path


class Driver:
    def __init__(self, path, max_bytes=None):
        self.flushes = []
        self.budget = Budget()
        self.store = open_store(
            path,
            io=IOHub(),
            max_bytes=max_bytes,
            budget=self.budget,
            on_flush=lambda size, seconds: self.flushes.append(size),
            on_progress=None,
        )
        self._loaded = Signal()
        self.queues = {}
        for spec in self.store.topology().queues:
            self.queues[spec.name] = self.store.open_queue(spec, self._on_loaded)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    def _on_loaded(self):
        self._loaded.set()

    def subqueue(self, name="q", priority=0, **options):
        if name not in self.queues:
            spec = QueueSpec("/", name, **options)
            self.queues[name] = self.store.open_queue(spec, self._on_loaded)
        backlog = self.queues[name]
        return backlog.subqueues.get(priority) or backlog.add_subqueue(priority)

    def delete(self, name):
        backlog = self.queues.pop(name)
        for subqueue in backlog.subqueues.values():
            purge(subqueue)
        backlog.delete()

    def sync(self):
        """Wait for a seal and its commit, and return what a publisher would be told."""
        answers, answered = [], Signal()
        self.store.when_synced(lambda synced: (answers.append(synced), answered.set()))
        assert answered.wait(PATIENCE)
        return answers[0]

    def publish(self, *bodies, queue="q", persistent=True):
        """One commit."""
        for body in bodies:
            self.subqueue(queue).append(message(body, persistent))
        return self.sync()

    def take(self, subqueue):
        assert subqueue.count
        while peek(subqueue) is None:
            self._loaded = Signal()
            assert self.store.failure is None
            assert self._loaded.wait(PATIENCE)
        subqueue.awaited = False
        return subqueue.take(True)

    def drain(self, name="q"):
        subqueue, bodies = self.subqueue(name), []
        while subqueue.count:
            entry = self.take(subqueue)
            subqueue.forget(entry)
            bodies.append(entry.message.body)
        return bodies

    def bodies(self, name="q"):
        return [entry.message.body for entry in self.subqueue(name).browse()]
