"""What has happened to one subqueue's positions since its last commit."""

from __future__ import annotations

from itertools import islice

from amqpg.broker.store.commit import Commit
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.ranges import merged
from amqpg.broker.store.segments import Segments
from amqpg.broker.store.steps import Steps

#: How many entries, ranges or counts one step of a seal deals with.
STEP = 1024


class Changes:
    __slots__ = ("appended", "progressed", "recorded", "returns", "settled")

    def __init__(self) -> None:
        #: How many of the subqueue's unplaced entries belong to this commit.
        self.appended = 0
        #: One of those must come back after a restart.
        self.recorded = False
        #: Starts and stops of the positions that are gone.
        self.settled: list[int] = []
        #: How often the messages at these positions have been given back.
        self.returns: dict[int, int] = {}
        #: Some of that concerns a message that would come back after a restart.
        self.progressed = False

    def apply(self, log_state: LogState, commit: Commit, segments: Segments) -> Steps:
        """Call it once the commit has all its messages, since they may be among the settled."""
        for low in range(0, len(self.settled), 2 * STEP):
            bounds = merged(self.settled[low : low + 2 * STEP])
            log_state.settle(bounds)
            if self.progressed:
                commit.records.append(log_state.progress(bounds, {}))
            for addresses, lengths in log_state.index.remove(bounds):
                segments.release(addresses, lengths)
                yield None
        returns = iter(self.returns.items())
        while some := dict(islice(returns, STEP)):
            commit.records.append(log_state.progress([], some))
            yield None
        if self.progressed and not self.settled and not self.returns:
            commit.records.append(log_state.progress([], {}))
