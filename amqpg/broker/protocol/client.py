"""One client as its channels see it: who it is, how to write to it, and how to wait for it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, Protocol

from gevent.event import Event

from amqpg.broker.access.control import Action, Resource
from amqpg.broker.access.permits import Permits
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.protocol.context import Context
from amqpg.broker.protocol.liveness import Stopwatch, has_left, probe
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.replies import Reply
from amqpg.net.hub import let_others_run
from amqpg.net.timer import LoopTimer
from amqpg.net.transport import Transport

#: Reading stops while this many bytes of answers wait. It is far above the bound on deliveries,
#: since a blocking client may write a great deal before it reads anything.
REPLY_BUFFER = 16 * 1024 * 1024
#: Seconds for which a direct reply-to caller that reads nothing may hold up its responders.
CALLER_PATIENCE = 30.0

#: How often a paused connection looks whether its client still lives.
_POLL = 1.0


class Interrupted(Exception):
    """The connection or the channel began to close while a request was waiting."""


class OwesConfirms(Protocol):
    def end_batch(self) -> None: ...


class Stalled(Protocol):
    def wake(self) -> None: ...


class Client:
    def __init__(self, context: Context, transport: Transport, address: tuple[str, int]) -> None:
        self.context = context
        self.services = context.services
        self.transport = transport
        transport.on_drain = self._on_drain
        self.id = next(context.ids)
        self.host: str = address[0]
        self.peer = (
            f"[{self.host}]:{address[1]}" if ":" in self.host else f"{self.host}:{address[1]}"
        )
        #: Our end of its socket.
        self.local_address = ("", 0)
        #: Milliseconds since the epoch.
        self.connected_at = self.services.timers.clock()

        # The handshake fills these in.
        self.user: str | None = None
        self.name: str | None = None
        self.product: str | None = None
        self.mechanism = ""
        #: Its client properties, as an encoded table. That takes far less memory than a dict.
        self.properties = b""
        self.capabilities: frozenset[str] = frozenset()
        self.frame_max = self.channel_max = self.heartbeat = 0
        self.vhost: VirtualHost  # these two only once `opened`
        self.permits: Permits
        self.opened = False

        self.closing = False
        #: Whether an alarm is on, and whether it has paused this connection.
        self.alarmed = bool(context.alarms.raised)
        self.blocked = False
        #: The model's time when the frames now being handled were read.
        self.now = 0
        #: Whether those frames have held a publish.
        self.has_published = False
        #: Whether the store has recorded a publish of its own since it was last asked about them.
        self.has_recorded = False
        #: The `Confirms` of the channels that have published since the last `end_batch`.
        self.owed_confirms: list[OwesConfirms] = []
        #: Consumers that found the write buffer full, longest waiting first.
        self.stalled: OrderedDict[Stalled, None] = OrderedDict()
        #: Bytes of answers since the write buffer was last empty.
        self.replies = 0
        #: Its part of the budget's `oversized`. A body stays whole until the last of it is sent.
        self.oversized = 0
        #: Bytes that this connection's transactions hold.
        self.uncommitted = 0
        #: Whether it has consumed, or declared an exclusive queue, so that its death would matter.
        self.holds_something = False
        #: Direct reply-to callers whose write buffers this client's replies have filled.
        self.slow_callers: set[Client] = set()

        #: Clients that wait for this one's write buffer to drain.
        self._await_drain: set[Client] = set()
        self._awaits_safety = False
        self._gone = False
        self._tasks = 0
        self._changed: Event | None = None
        self._deadline: LoopTimer | None = None

    def certificate(self) -> Mapping[str, Any] | None:
        """The client's verified certificate, if it showed one."""
        cipher = self.transport.cipher
        return cipher.peer_certificate() if cipher else None

    def has_unsafe_publishes(self) -> bool:
        """Whether a crash might still lose one. An ack may then stand for that message."""
        if self.has_recorded and not self._awaits_safety:
            self.has_recorded = False
            if self.services.store.has_unsynced():
                self._awaits_safety = True
                self.services.store.when_safe(self._on_safe)
        return self._awaits_safety

    def _on_safe(self, safe: bool) -> None:
        self._awaits_safety = False
        self.has_recorded |= not safe

    # Writing

    def send(self, channel: int, method: Method) -> None:
        self.reply(method.frame(channel))

    def reply(self, frames: bytes) -> None:
        self.replies += len(frames)
        self.transport.write(frames)

    def end_batch(self) -> None:
        """Answer all the publishes handled so far, with as few frames as can be."""
        while self.owed_confirms:
            self.owed_confirms.pop().end_batch()

    def count_oversized(self, size: int) -> None:
        """Of a delivery that fills the write buffer by itself. It takes the place of the last."""
        self.services.budget.oversized += size - self.oversized
        self.oversized = size

    def _on_drain(self) -> None:
        self.replies = 0
        self.count_oversized(0)
        if self.stalled:
            self._wake_stalled()
        for client in self._await_drain:
            client.wake()

    def _wake_stalled(self) -> None:
        # One at a time from the front, so that a busy queue cannot keep the others waiting.
        for _ in range(len(self.stalled)):
            if not self.stalled or self.transport.pending >= self.services.budget.delivery_buffer:
                break
            self.stalled.popitem(last=False)[0].wake()
            if self.stalled and self.services.scheduler.spend(1) and not self.blocked:
                self.services.scheduler.defer(self._wake_stalled)
                break

    def start(self, task: Task) -> None:
        """Have the scheduler do long work on this client's behalf. Call it from anywhere."""
        self._tasks += 1
        self.services.scheduler.start(task, self._on_task_ended)

    def _on_task_ended(self) -> None:
        self._tasks -= 1
        self.wake()

    # Waiting, in the connection's own greenlet. It reads nothing meanwhile.

    def begin_slice(self) -> None:
        self.now = self.services.timers.clock()
        self.services.scheduler.begin_slice()

    def give_way(self) -> None:
        """Let other clients be served, if this one has had the hub for long."""
        if self.services.scheduler.is_overdue():
            self.end_batch()
            let_others_run()
            self.begin_slice()

    def wait(self, done: Callable[[], object]) -> None:
        """Wait until `done()`, which is asked again after each `wake`.

        A failed write does not end the wait, since what the client sent before it left counts.
        """
        self.end_batch()
        self._changed = changed = Event()
        try:
            while not done():
                changed.clear()
                changed.wait(_POLL)
        finally:
            self._changed = None
        self.begin_slice()

    def wake(self) -> None:
        if self._changed is not None:
            self._changed.set()

    def wait_while_open(self, done: Callable[[], object]) -> None:
        self.wait(lambda: self.closing or done())
        if self.closing:
            raise Interrupted

    def complete(self, task: Task) -> None:
        """Start a task and wait for its end. If the connection closes, the task still goes on."""
        self.start(task)
        if self._tasks:
            self.wait_while_open(lambda: not self._tasks)

    def wait_for_tasks(self) -> None:
        """Wait even though the connection is closing."""
        if self._tasks:
            self.wait(lambda: not self._tasks or self.context.stopping)

    def wait_for_queue(self, queue: Queue, done: Callable[[], bool]) -> None:
        """Wait for something that depends on the queue's front, or until the store has failed."""

        def is_over() -> bool:
            if done() or self.services.store.failure is not None:
                return True
            queue.watch(self.wake)
            return False

        self.wait_while_open(is_over)

    def wait_while_behind(self, queue: Queue) -> None:
        """On a full disk its dead letters may wait for long, so a death must be noticed."""
        silence, first_look = Stopwatch(), monotonic() + _POLL

        def may_go_on() -> bool:
            if self.holds_something and monotonic() > first_look:
                probe(self.transport, silence, self.heartbeat)
                self.resume_if_gone()
            return self._gone or not queue.is_behind()

        self.wait_for_queue(queue, may_go_on)

    def wait_for_sync(self) -> None:
        """Return once all that the store has recorded is on the disk."""
        store = self.services.store
        if store.failure is not None or not self.wait_for_store(self.wait_while_open):
            why = store.failure or store.refusal
            raise Refusal(Reply.INTERNAL_ERROR, f"cannot write to the disk: {why}")

    def wait_for_store(self, wait: Callable[[Callable[[], object]], None]) -> bool:
        """Wait, in the given way, for the store's next sync. Return whether it worked."""
        return self._await_store(self.services.store.when_synced, wait)

    def wait_out_congestion(self) -> None:
        self._await_store(self.services.store.when_relieved, self.wait_while_open)

    def _await_store(
        self,
        when: Callable[[Callable[[bool], None]], None],
        wait: Callable[[Callable[[], object]], None],
    ) -> bool:
        if not self.services.store.has_unsynced():
            return True
        outcome: list[bool] = []

        def on_synced(synced: bool) -> None:
            outcome.append(synced)
            self.wake()

        self.end_batch()  # so that earlier confirms go out before the answer that waits here
        when(on_synced)
        wait(lambda: outcome)
        return outcome[0]

    def wait_for_reader(self) -> None:
        """Stop taking requests from a client that does not read the answers."""
        self._wait_until_read(self, 2 * self.heartbeat)
        self.replies = self.transport.pending

    def wait_for_callers(self) -> None:
        """Stop taking replies from a responder until its callers have read the earlier ones."""
        while self.slow_callers:
            self._wait_until_read(self.slow_callers.pop(), CALLER_PATIENCE)

    def _wait_until_read(self, reader: Client, patience: float) -> None:
        """Cut the reader off if it reads nothing for `patience` seconds, unless that is 0."""
        transport = reader.transport
        stuck = Stopwatch()

        def caught_up() -> bool:
            # One that an alarm has blocked may be stuck in a write, through no fault of its own.
            sent = transport.written - transport.pending
            if 0 < patience < stuck.since_change(sent) and not reader.blocked:
                transport.hang_up(TimeoutError(f"the client has read nothing for {patience:g} s"))
            return transport.pending <= REPLY_BUFFER

        reader._await_drain.add(self)
        try:
            self.wait_while_open(caught_up)
        finally:
            reader._await_drain.discard(self)

    def on_alarm(self) -> None:
        self.alarmed = bool(self.context.alarms.raised) and not self._gone
        self.wake()

    def wait_out_alarm(self) -> None:
        """What a client sent before it left waits too, unless that keeps others waiting."""
        tell = "connection.blocked" in self.capabilities
        if tell:
            self.send(0, methods.ConnectionBlocked(self.context.alarms.reason))
        silence = Stopwatch()

        def may_go_on() -> bool:
            if self.alarmed and self.holds_something:
                probe(self.transport, silence, self.heartbeat)
            if self.alarmed and (self.holds_something or self.context.is_full()):
                self.resume_if_gone()
            return not self.alarmed

        self.blocked = True
        try:
            self.wait_while_open(may_go_on)
        finally:
            self.blocked = False
        if tell:
            self.send(0, methods.ConnectionUnblocked())
        self._wake_stalled()

    def resume_if_gone(self) -> bool:
        """Read a client that has left to its end, in spite of alarms. It can send no more."""
        if has_left(self.transport):
            self.transport.hang_up(ConnectionResetError("the peer closed the socket"))
            self._gone = True
            self.on_alarm()
        return self._gone

    def permit(self, action: Action, kind: Resource, name: str) -> None:
        """Refuse what the user may not do. It may yield, so ask before looking into the model."""
        if not self.permits.has(action, kind, name):
            self.end_batch()
            try:
                self.permits.check(action, kind, name)
            finally:
                if self.closing:
                    raise Interrupted
            self.now = self.services.timers.clock()

    # Cutting off

    def abort_after(self, seconds: float, reason: str) -> None:
        self.cancel_abort()
        self._deadline = LoopTimer(partial(self.abort, reason))
        self._deadline.start(seconds)

    def cancel_abort(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def abort(self, reason: str) -> None:
        """Close the socket now. The connection's greenlet wakes, and cleans up."""
        self.closing = True
        self.cancel_abort()
        self.transport.close(ConnectionAbortedError(reason))
        self.count_oversized(0)
        self.owed_confirms.clear()
        self.slow_callers.clear()
        self.wake()
