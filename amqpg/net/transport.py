"""One TCP connection: reading, the write buffer, heartbeats and TLS.

A transport belongs to the hub that made it, and is used from that thread only. One greenlet
reads. Anything may write, since `write` only appends: all that one turn of the hub wrote leaves in
one `send`. Every failure is an `OSError` from `read`.
"""

from __future__ import annotations

import _socket
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import gevent
from greenlet import getcurrent

from amqpg.codec.frames import HEARTBEAT_FRAME
from amqpg.net.timer import LoopTimer

if TYPE_CHECKING:
    from ssl import SSLContext

    from amqpg.net.tls import Cipher

#: Small enough that one batch holds the hub briefly, and that malloc needs no mmap for it.
READ_SIZE = 65536
_LARGE_READ = 2**20

# Parts of this average size go out as they are, which spares large bodies a copy.
_LARGE_PART = 4096
_MOST_PARTS = 256
_CAN_GATHER = hasattr(_socket.socket, "sendmsg")  # Windows cannot

_READ, _WRITE = 1, 2
# The heartbeat timer ticks twice a period, and two periods of silence mean a dead peer.
_SILENT_TICKS = 4


class Transport:
    __slots__ = (
        "_awaits_room",
        "_flushing",
        "_heartbeats",
        "_hub",
        "_loop",
        "_parts",
        "_readable",
        "_reader",
        "_silent_ticks",
        "_socket",
        "_starved_at",
        "_starved_until",
        "_unsent",
        "_writable",
        "_written_at_tick",
        "cipher",
        "error",
        "on_drain",
        "pending",
        "received",
        "written",
    )

    def __init__(self, connected: Any) -> None:
        """Take over the descriptor of any kind of connected socket."""
        # The C type, which patching leaves alone and which never waits.
        self._socket = _socket.socket(fileno=connected.detach())
        self._socket.setblocking(False)
        with suppress(OSError):  # a peer that has gone already shows up in `read`
            self._socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._hub: Any = gevent.get_hub()
        self._loop = self._hub.loop
        self._readable: Any = self._loop.io(self._socket.fileno(), _READ)
        self._writable = self._loop.io(self._socket.fileno(), _WRITE)
        self._heartbeats: LoopTimer | None = None
        #: The greenlet that waits for bytes.
        self._reader: Any = None
        self._parts: list[bytes | memoryview] = []
        self._unsent: list[bytes | memoryview] = []
        self._flushing = self._awaits_room = False
        self._silent_ticks = 0
        self._written_at_tick = 0
        # When the next tick is overdue, and how long an overdue one may be what makes the peer go.
        self._starved_at = float("inf")
        self._starved_until = 0.0
        self.cipher: Cipher | None = None
        #: Why nothing more can be sent. Only copies are raised: a traceback would lead back here.
        self.error: OSError | None = None
        #: Bytes written and not yet with the kernel. Writers bound the buffer by watching this.
        self.pending = 0
        #: Called in the hub whenever `pending` falls to 0, by sending or by failing.
        self.on_drain: Callable[[], None] | None = None
        #: Bytes ever written. The heartbeat timer tells by it whether we have been silent.
        self.written = 0
        #: Bytes ever read.
        self.received = 0

    # Reading

    def read(self, last_frame_size: int = 0, most: int = 1 << 30) -> bytes:
        """Wait for bytes. It always yields, so that a busy peer cannot starve the others."""
        # A batch costs by its frames, not its bytes, so large ones are read many at a time.
        size = min(READ_SIZE + min(8 * last_frame_size, _LARGE_READ), most)
        if self.cipher is None:
            return self._receive(size)
        data = self.cipher.decrypt(b"")
        while not data:
            data = self.cipher.decrypt(self._receive(size))
        return data

    def read_first(self, first: bool) -> None:
        """Whether `read` wakes ahead of all else that is ready. Only the reader may call it."""
        if self._readable is not None:
            self._readable.priority = int(first)

    def _receive(self, size: int) -> bytes:
        while True:
            if self._readable is None:
                raise copy(self.error) or ConnectionAbortedError()
            try:
                self._reader = getcurrent()
                self._readable.start(self._reader.switch)
                self._hub.switch()
            finally:
                self._reader = None
                if self._readable is not None:
                    self._readable.stop()
            if self._readable is None:
                continue
            try:
                data = self._socket.recv(size)
            except BlockingIOError:
                continue
            if not data:
                raise ConnectionResetError("the peer closed the socket")
            self._silent_ticks = 0
            self.received += len(data)
            return data

    # Writing

    def write(self, data: bytes | memoryview) -> None:
        """Append to the buffer. Never waits or raises; after a failure the bytes are dropped."""
        if self.error is None:
            self._parts.append(data)
        self._count(len(data))

    def write_all(self, pieces: list[bytes | memoryview]) -> None:
        """Write in one step, so that a signal handler that raises cannot leave half a frame."""
        size = 0
        for piece in pieces:
            size += len(piece)
        if self.error is None:
            self._parts += pieces
        self._count(size)

    def _count(self, size: int) -> None:
        self.written += size
        if self.error is None:
            self.pending += size
            if not self._flushing:
                self._loop.run_callback(self.flush)
                self._flushing = True

    def flush(self) -> None:
        """Send what the kernel takes now, and the rest when it can."""
        try:
            if self.error is None:
                self._flush()
        except BaseException:  # Ctrl-C, say, just as `send` returned: how much it took is unknown
            self.close(ConnectionAbortedError("a write was interrupted"))
            raise

    def _flush(self) -> None:
        try:
            while self._unsent or self._take():
                self._send()
        except BlockingIOError:
            self._flushing = self._awaits_room = True
            self._writable.start(self.flush)
            return
        except OSError as error:
            # The reader goes on: the peer's reason for hanging up may be waiting for it.
            self._stop_writing(error)
        self.pending = 0  # also if a signal handler raised between a write and its count
        self._flushing = False
        if self._awaits_room:
            self._awaits_room = False
            self._writable.stop()
        if self.on_drain is not None:
            self.on_drain()

    def _take(self) -> bool:
        """Move all that was written into `_unsent`, which is empty."""
        parts = self._parts
        if not parts:
            return False
        if self.cipher is not None:
            self.cipher.encrypt(b"".join(parts))
            self._unsent.append(self.cipher.output())
            self.pending = len(self._unsent[0])
        elif self.pending < len(parts) * _LARGE_PART or not _CAN_GATHER:
            self._unsent.append(b"".join(parts))
        else:
            self._unsent += parts
        parts.clear()
        return True

    def _send(self) -> None:
        unsent = self._unsent
        if len(unsent) == 1:
            sent = self._socket.send(unsent[0])
        else:
            sent = self._socket.sendmsg(unsent[:_MOST_PARTS])
        self.pending -= sent
        whole = 0
        while whole < len(unsent) and len(unsent[whole]) <= sent:
            sent -= len(unsent[whole])
            whole += 1
        if whole == len(unsent):
            unsent.clear()
            return
        del unsent[:whole]
        if sent:
            unsent[0] = memoryview(unsent[0])[sent:]
            raise BlockingIOError

    def _stop_writing(self, error: OSError) -> None:
        self.error = copy(error)
        self._parts.clear()
        self._unsent.clear()
        self.pending = 0

    # TLS and heartbeats

    def start_tls(self, context: SSLContext, *, server_side: bool, server_name: str | None) -> None:
        """Shake hands, before anything else is read or written. The caller sets the deadline."""
        from amqpg.net.tls import Cipher  # here, since a plain connection must not load ssl

        cipher = Cipher(context, server_side, server_name)
        received = b""
        while True:
            try:
                if cipher.shake_hands(received):
                    break
            finally:  # after a failure too, so that the peer gets the alert
                self.write(cipher.output())
                self.flush()
            received = self._receive(READ_SIZE)
        self._take()  # what is left of the handshake must not be encrypted again
        self.cipher = cipher

    def start_heartbeats(self, period: float) -> None:
        """Keep the peer hearing from us, and fail `read` after two periods of its silence."""
        if period and self.error is None:
            self._heartbeats = LoopTimer(partial(self._tick, period))
            self._heartbeats.start(period / 2, repeat=True)
            self._starved_at = monotonic() + period

    def was_starved(self) -> bool:
        """Whether the hub was lately held for so long that heartbeats were missed."""
        return not self._starved_until <= monotonic() <= self._starved_at

    def _tick(self, period: float) -> None:
        now = monotonic()
        if now > self._starved_at:
            self._starved_until = now + 2 * period
        self._starved_at = now + period
        if self.written == self._written_at_tick and not self.pending:
            self.write(HEARTBEAT_FRAME)
        self._written_at_tick = self.written
        # Counting ticks spent in `read` blames the peer neither for our pauses nor a stalled hub.
        if self._reader is not None:
            self._silent_ticks += 1
            if self._silent_ticks > _SILENT_TICKS:
                self.close(TimeoutError(f"missed heartbeats: nothing heard for {2 * period:g} s"))

    # Closing

    def fileno(self) -> int:
        """For looking at the socket's state. It is -1 once closed."""
        return self._socket.fileno()

    def hang_up(self, error: OSError) -> None:
        """Send and accept no more. `read` still returns what has arrived, and then raises."""
        self._stop_writing(self.error or error)
        with suppress(OSError):  # it has been reset already
            self._socket.shutdown(_socket.SHUT_RDWR)

    def close(self, error: OSError | None = None) -> None:
        """Close now, sending nothing more, so it is safe in a forked child. `read` raises."""
        if self._readable is None:
            return
        self._stop_writing(error or ConnectionAbortedError("the socket was closed"))
        if self._heartbeats is not None:
            self._heartbeats.cancel()
        for watcher in (self._readable, self._writable):
            watcher.stop()
            watcher.close()
        self._readable = self._heartbeats = self.on_drain = None
        self._socket.close()
        if self._reader is not None:
            self._loop.run_callback(self._wake_reader)

    def _wake_reader(self) -> None:
        if self._reader is not None:
            self._reader.switch()
