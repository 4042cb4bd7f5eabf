"""The last minutes of rates and depths, so that the charts are full when the page is opened."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from amqpg.broker.node import Node
from amqpg.broker.stats import COUNTS, broker_counts, summed, vhost_counts
from amqpg.net.timer import LoopTimer

INTERVAL = 2.0
_SAMPLES = 301


class History:
    def __init__(self, node: Node) -> None:
        self._node = node
        #: When; the whole broker's counts; and each virtual host's.
        self._samples: deque[tuple[float, list[int], dict[str, list[int]]]] = deque(maxlen=_SAMPLES)
        self._timer = LoopTimer(self._sample)
        self._timer.start(INTERVAL, repeat=True)
        self._sample()

    def _sample(self) -> None:
        each = {name: vhost_counts(host) for name, host in self._node.context.vhosts.items()}
        whole = broker_counts(self._node.services, each.values())
        self._samples.append((time.monotonic(), whole, each))

    def series(self, vhosts: set[str]) -> dict[str, list[Any]]:
        """A list for each count, oldest first, and under "age" how many seconds ago each was."""
        now = time.monotonic()
        rows = [
            whole if vhosts >= each.keys() else summed([each[v] for v in vhosts & each.keys()])
            for _, whole, each in self._samples
        ]
        columns = {name: [row[at] for row in rows] for at, name in enumerate(COUNTS)}
        return {"age": [round(now - when, 3) for when, _, _ in self._samples], **columns}

    def close(self) -> None:
        self._timer.cancel()
