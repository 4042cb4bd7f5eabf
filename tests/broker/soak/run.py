"""Starts and kills the broker under its clients, and then has them consume all that is left."""

import collections
import contextlib
import itertools
import json
import random
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import gevent

from amqpg.broker.store import check
from tests.broker.soak.account import Account
from tests.broker.soak.clients import Consumer, Publisher, clients_of
from tests.broker.soak.plan import plan
from tests.support import bystander
from tests.support.peer import Peer

MEMORY_LIMIT = 100_000_000
MOST_MEMORY = 1.5 * MEMORY_LIMIT
LONGEST_WAIT = 0.05
#: How many looks in a row, a second apart, may find that a client with work has got nowhere.
MOST_IDLE_LOOKS = 30


@dataclass
class Outcome:
    kills: int = 0
    confirmed: int = 0
    deliveries: int = 0
    peak_memory: int = 0
    waits: list = field(default_factory=list)
    longest_idle: int = 0
    #: Seconds that each start took, and that consuming what was left took.
    starts: list = field(default_factory=list)
    drain: float = 0

    def figures(self):
        return [
            ("Kills", f"{self.kills}"),
            ("Confirmed publishes, all accounted for", f"{self.confirmed:,}"),
            ("Deliveries", f"{self.deliveries:,}"),
            (
                "Peak memory, MB",
                f"{self.peak_memory / 1e6:.0f}",
            ),
            ("A bystander's longest wait, ms of CPU", f"{max(self.waits) * 1e3:.1f}"),
            ("The longest that a client with work got nowhere, s", f"{self.longest_idle}"),
            ("The slowest start, s", f"{max(self.starts):.1f}"),
            ("All starts, s", f"{sum(self.starts):.0f}"),
            ("Consuming what was left, s", f"{self.drain:.0f}"),
        ]

    def shortfalls(self, longest_wait=LONGEST_WAIT):
        if self.peak_memory > MOST_MEMORY:
            yield f"the broker grew to {self.peak_memory / 1e6:.0f} MB"
        if max(self.waits) > longest_wait:
            yield f"a bystander waited {max(self.waits) * 1e3:.0f} ms"


def soak(directory, seconds, seed):
    """Raises AssertionError if a message is lost or doubled, or a client is starved."""
    return _Soak(directory, seed).run(seconds)


class _Soak:
    def __init__(self, directory, seed):
        self._data, self._log = directory / "data", directory / "log"
        self._random = dice = random.Random(seed)
        self._groups = plan(dice)
        self._accounts = [Account(*each) for each in enumerate(self._groups)]
        styles = itertools.cycle(dice.sample(Consumer.STYLES, len(Consumer.STYLES)))
        self._clients = [
            client
            for group, account in zip(self._groups, self._accounts, strict=True)
            for client in clients_of(group, account, dice, styles)
        ]
        self._progress = dict.fromkeys(self._clients, 0)
        self._idle = collections.Counter()
        self._outcome = Outcome()

    def run(self, seconds):
        outcome, left = self._outcome, seconds
        while True:
            span = min(left, self._random.uniform(2, min(30, max(2, seconds / 3))))
            left -= span
            with self._life() as look:
                deadline = time.monotonic() + span
                while time.monotonic() < deadline:
                    look(min(1, deadline - time.monotonic()))
                if not left:
                    self._finish(look)
                    outcome.drain = time.monotonic() - deadline
                    break
            outcome.kills += 1
            for account in self._accounts:
                account.note_kill()
        report = check(self._data)
        assert report.damage == []
        assert not re.search("ERROR|Traceback", log := self._log.read_text()), log[-3000:]
        assert [str(client) for client in self._clients if not client.progress] == []
        outcome.confirmed = sum(account.confirmed for account in self._accounts)
        outcome.deliveries = sum(c.progress for c in self._clients if isinstance(c, Consumer))
        return outcome

    def _finish(self, look):
        for client in self._clients:
            client.is_finishing = True
        publishers = [client for client in self._clients if isinstance(client, Publisher)]
        last, idle = None, 0
        while True:
            look(1)
            is_owed = any(owed for each in self._accounts for owed in each.owed.values())
            if not is_owed and not any(publisher.is_waiting for publisher in publishers):
                return
            progress = sum(client.progress for client in self._clients)
            last, idle = progress, idle + 1 if progress == last else 0
            assert idle < MOST_IDLE_LOOKS, (
                f"confirmed, and never delivered: {[a.debts() for a in self._accounts]!r:.2000}"
            )

    @contextlib.contextmanager
    def _life(self):
        """Yield a function that lets the clients work for a while, and then checks on them."""
        command = [sys.executable, "-m", "amqpg", "serve", "--port=0", "--json"]
        command += [f"--memory-limit={MEMORY_LIMIT}", f"--data-dir={self._data}"]
        with contextlib.ExitStack() as stack:
            began = time.monotonic()
            log = stack.enter_context(self._log.open("a"))
            broker = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
            )
            stack.callback(broker.kill)
            ready = json.loads(broker.stdout.readline() or self._log.read_text())
            self._outcome.starts.append(time.monotonic() - began)
            channel = stack.enter_context(Peer(ready["url"])).open().channel()
            channel.declare("results", {"x-max-length": 10})
            for group, account in zip(self._groups, self._accounts, strict=True):
                group.declare(channel)
                account.life += 1
            with bystander.watching(ready["port"], broker.pid) as waits:
                greenlets = [gevent.spawn(client.run, ready["url"]) for client in self._clients]
                stack.callback(gevent.killall, greenlets)

                def look(seconds):
                    gevent.sleep(seconds)
                    gevent.joinall(greenlets, timeout=0, raise_error=True)
                    assert broker.poll() is None, self._log.read_text()[-3000:]
                    self._check_progress(channel)

                yield look
                status = Path(f"/proc/{broker.pid}/status").read_text()
                broker.kill()
            gevent.joinall(greenlets, raise_error=True)
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
        self._outcome.peak_memory = max(self._outcome.peak_memory, peak)
        self._outcome.waits += waits

    def _check_progress(self, channel):
        for client in self._clients:
            if client.progress != self._progress[client] or not client.is_waiting:
                self._progress[client], self._idle[client] = client.progress, 0
            elif client.has_work(channel):
                self._idle[client] += 1
                assert self._idle[client] < MOST_IDLE_LOOKS, (
                    f"{client} gets nowhere. The log ends:\n{self._log.read_text()[-1500:]}"
                )
        self._outcome.longest_idle = max(self._outcome.longest_idle, *self._idle.values())
