"""One subqueue's side of group commit: it notes changes, and hands them to a seal in steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, cast

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.ranges import merged

if TYPE_CHECKING:
    from amqpg.broker.store.journal import Journal

#: How many entries, ranges or counts one step of a seal deals with.
STEP = 1024


class Pager(Protocol):
    taken: int

    def keep_tail(self) -> None: ...

    def needs_writing(self, entry: Entry) -> bool: ...

    def on_written(self, entries: list[Entry]) -> None: ...


class Changes:
    """What has happened to the subqueue's positions since its last commit."""

    __slots__ = ("appended", "needs_seal", "progressed", "recorded", "returns", "settled")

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
        #: There is work for a seal, even if all the new entries are acked before it.
        self.needs_seal = False


class Recorder:
    __slots__ = (
        "changes",
        "journal",
        "log_state",
        "on_emptied",
        "on_idle",
        "pager",
        "removing",
        "sealed_below",
        "sealing",
        "settled_from",
        "settled_to",
        "unlisted",
        "unplaced",
    )

    def __init__(self, journal: Journal, log_state: LogState, pager: Pager) -> None:
        self.journal = journal
        self.log_state = log_state
        self.pager = pager
        #: The entries that may have to be written, by position.
        self.unplaced: list[Entry] = []
        #: How many of those have been acked since the last cut, and so need not be.
        self.unlisted = 0
        #: No seal has taken an entry at this position or a later one.
        self.sealed_below = 0
        #: What the next seal will take, and what the one under way has taken.
        self.changes: Changes | None = None
        self.sealing: Changes | None = None
        #: The bounds that it has recorded as gone, and has yet to take out of the index.
        self.removing: list[int] = []
        #: The latest range of settled positions is kept apart, since most acks only extend it.
        self.settled_from = 0
        self.settled_to = 0
        #: Set once the queue is deleted, and called when the last of its entries is gone.
        self.on_emptied: Callable[[], None] | None = None
        #: Called once, after a seal that leaves no change behind.
        self.on_idle: Callable[[], None] | None = None

    # Noting

    def add(self, entry: Entry, message: Message) -> None:
        entry.listed = True
        self.unplaced.append(entry)
        changes = self._changes()
        if entry.recorded:
            changes.recorded = True
        self.journal.count(entry, message)

    def note_early_ack(self, entry: Entry) -> None:
        """A recorded entry is acked before it is stored. Unless it is sealed, it never will be."""
        if self.journal.held:  # a transaction's ack counts only together with its publishes
            return
        entry.acked = True
        self.journal.review_soon()
        if entry.position < self.sealed_below:
            return
        entry.recorded = entry.listed = False
        self.unlisted += 1
        if 2 * self.unlisted > len(self.unplaced) and self.sealing is None:
            self._drop_unlisted()

    def _drop_unlisted(self) -> None:
        unplaced, self.unplaced, self.unlisted = self.unplaced, [], 0
        for entry in unplaced:
            if entry.listed:
                self.unplaced.append(entry)

    def forget(self, entry: Entry) -> None:
        # One that the log never heard of needs no seal. It only keeps the ranges from splintering.
        if entry.listed or self.log_state.durable:
            self._extend(entry.position, entry.position + 1)
        if entry.recorded:
            self._progress()
        elif entry.listed or self.on_emptied is not None:
            self.touch()

    def settle(self, start: int, stop: int) -> None:
        """These positions hold nothing that would come back after a restart."""
        self._extend(start, stop)
        self.touch()

    def purge(self, start: int, stop: int) -> None:
        self.settle(start, stop)
        if start < stop and self.log_state.durable:
            self._progress()

    def note_returns(self, entry: Entry) -> None:
        self._progress().returns[entry.position] = entry.returns

    def note_stop(self, cursor: int) -> None:
        """Record how far deliveries went, which only a clean stop can vouch for."""
        if self.log_state.durable and cursor > self.log_state.delivered_below:
            self.log_state.delivered_below = cursor
            self._progress()

    def _extend(self, start: int, stop: int) -> None:
        if start != self.settled_to:
            self._close_range()
            self.settled_from = start
        self.settled_to = stop

    def _close_range(self) -> None:
        if self.settled_from < self.settled_to:
            settled = self.touch().settled
            settled.append(self.settled_from)
            settled.append(self.settled_to)
            self.settled_from = self.settled_to

    def _progress(self) -> Changes:
        changes = self.touch()
        changes.progressed = self.journal.changed = True
        return changes

    def touch(self) -> Changes:
        changes = self._changes()
        changes.needs_seal = True
        return changes

    def _changes(self) -> Changes:
        if self.changes is None:
            self.changes = Changes()
            self.journal.touch(self)
        return self.changes

    def is_idle(self) -> bool:
        return self.changes is None and self.sealing is None

    def close(self) -> None:
        """The pager is gone for good. Without a cycle, both are freed at once, even if frozen."""
        self.pager = cast("Pager", None)

    # Sealing. The model runs between these steps, and what it changes belongs to the next commit.

    def cut(self) -> bool:
        """Return whether the seal has anything more to do here."""
        changes = self._changes()
        if not (self.unplaced or changes.needs_seal or self.on_idle is not None):
            self.changes = None
            return False
        self._close_range()
        changes.appended, self.unlisted = len(self.unplaced), 0
        if self.unplaced:
            self.sealed_below = self.unplaced[-1].position + 1
        self.sealing, self.changes = changes, None
        return True

    def place(self, commit: Commit) -> bool:
        """Put some of the new entries into the commit. Return whether more are left."""
        changes, pager = self.sealing, self.pager
        assert changes is not None
        if not changes.appended:
            return False
        pager.keep_tail()
        some = self.unplaced[: min(changes.appended, STEP)]
        entries = []
        for entry in some:
            if entry.recorded or (entry.listed and pager.needs_writing(entry)):
                entries.append(entry)
        # On a disk that is nearly full, they go out only to make way for a persistent entry.
        if entries and self.journal.space.is_low and not changes.recorded:
            del self.unplaced[: some.index(entries[0])]
            return False
        del self.unplaced[: len(some)]
        changes.appended -= len(some)
        if entries:
            self.log_state.place(entries, commit, self.journal.segments.head.start)
            commit.placed.append((pager.on_written, entries))
        return changes.appended > 0

    def apply_progress(self, commit: Commit) -> bool:
        """Apply some of what is gone or was given back. Return whether more is left.

        Call it once the commit has all its messages, since they may be among the settled.
        """
        changes, log_state = self.sealing, self.log_state
        assert changes is not None
        if not self.removing:
            returns = {}
            if changes.settled:
                self.removing = merged(changes.settled[: 2 * STEP])
                del changes.settled[: 2 * STEP]
                log_state.settle(self.removing)
            else:
                for _ in range(min(len(changes.returns), STEP)):
                    position, count = changes.returns.popitem()
                    returns[position] = count
            if changes.progressed:
                commit.records.append(log_state.progress(self.removing, returns))
        if self.removing and (removed := log_state.index.remove(self.removing)) is not None:
            self.journal.segments.release(removed.addresses, removed.lengths)
        return bool(self.removing or changes.settled or changes.returns)

    def end_seal(self) -> None:
        self.sealing = None
        if self.on_idle is not None and self.changes is None:
            on_idle, self.on_idle = self.on_idle, None
            on_idle()
        if self.on_emptied is not None and self.changes is None and not self.pager.taken:
            on_emptied, self.on_emptied = self.on_emptied, None
            self.unplaced = []
            on_emptied()

    def drop_changes(self) -> None:
        """The store has failed, and will write none of them."""
        self.unplaced, self.removing, self.on_idle = [], [], None
        self.end_seal()
