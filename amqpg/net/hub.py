"""Which hub does the I/O, and every way to cross from one thread to another.

In a monkey-patched process I/O runs on the main thread's hub. Otherwise it runs on one private
native thread, so that heartbeats go on while the program sleeps or computes. The choice is made at
first use, never at import, and again after a fork.

gevent's events, queues and locks must stay inside one thread. Only what is here may be shared.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import gevent
import gevent.hub
from gevent import monkey
from gevent._hub_local import get_hub_if_exists
from gevent.hub import Hub, Waiter
from greenlet import getcurrent, settrace

from amqpg.errors import Closed

if TYPE_CHECKING:
    from _thread import LockType, RLock

T = TypeVar("T")

#: The native thread's identity, a plain lock and a re-entrant one: real even when patched. Never
#: yield to the hub while holding either lock.
thread_id: Callable[[], int] = monkey.get_original("_thread", "get_ident")
native_lock: Callable[[], LockType] = monkey.get_original("_thread", "allocate_lock")
native_rlock: Callable[[], RLock] = monkey.get_original("_thread", "RLock")
_start_thread: Callable[..., int] = monkey.get_original("_thread", "start_new_thread")

#: What a signal handler may raise in any greenlet of the main thread. Clean up and raise it on, so
#: that gevent carries it to the main greenlet.
INTERRUPTS = (KeyboardInterrupt, SystemExit)

_LONGEST_WAIT = 1e9  # seconds; native locks refuse much more
_HALT_TIMEOUT = 5.0


class Signal:
    """A flag that is set once. Any thread or greenlet may set it, and any number may wait."""

    # No lock: a waiter enlists and then looks at the flag, `set` raises the flag and then looks
    # at the list, so one always sees the other.
    __slots__ = ("_flag", "_waiters")

    def __init__(self) -> None:
        self._flag = False
        self._waiters: list[Any] = []

    def is_set(self) -> bool:
        return self._flag

    def set(self) -> None:
        """Wake every waiter. It never blocks or yields, so a signal handler may call it."""
        self._flag = True
        # Waking twice does no harm. So a waiter is woken before it leaves the list, and a second
        # call finishes what Ctrl-C cut short.
        while self._waiters:
            try:
                io, waiter = entry = self._waiters[0]
            except IndexError:  # another thread took the last one
                return
            if io is not None:
                io.call_soon(waiter.switch, None)
            else:
                try:
                    waiter.release()
                except RuntimeError:  # another thread released it
                    pass
            self._forget(entry)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set; False if `timeout` seconds pass first. Other greenlets run on."""
        return self._wait(_LONGEST_WAIT if timeout is None else max(0, min(timeout, _LONGEST_WAIT)))

    def park(self) -> None:
        """Wait with no timer, which is cheaper and does not keep an otherwise idle hub alive."""
        self._wait(-1)

    def _wait(self, timeout: float) -> bool:
        if self._flag:
            return True
        hub: Any = get_hub_if_exists()
        timer = io = temporary = None
        waiter: Any
        if hub is None:  # no hub, so no greenlet to starve
            waiter = native_lock()
            waiter.acquire()
        else:
            waiter = Waiter(hub)
            io = _process.io_hub_of(hub)
            if io is None:  # a lasting IOHub would keep a finished thread's hub from being freed
                io = temporary = IOHub()
            if timeout >= 0:
                timer = hub.loop.timer(timeout)
                # The loop's clock is stale if this greenlet has been computing.
                timer.start(waiter.switch, None, update=True)
        entry = (io, waiter)
        try:
            self._waiters.append(entry)
            if not self._flag:
                if hub is None:
                    waiter.acquire(True, timeout)
                else:
                    waiter.get()
        finally:
            if timer is not None:
                timer.stop()
                timer.close()
            if temporary is not None:
                temporary.close()
            if not self._flag:
                self._forget(entry)
        return self._flag

    def _forget(self, entry: Any) -> None:
        try:
            self._waiters.remove(entry)
        except ValueError:  # another thread got there first
            pass


class Call(Generic[T]):
    """One run of a function, whose outcome a caller on another greenlet or thread waits for.

    What is no `Exception`, such as a kill or Ctrl-C, is raised on where it happened. The caller
    gets it too, or `if_killed` in its place.
    """

    def __init__(self, function: Callable[[], T], if_killed: Exception | None = None) -> None:
        self.finished = Signal()
        self.results: list[T] = []
        self._errors: list[BaseException] = []
        self._function = function
        self._if_killed = if_killed

    def perform(self) -> None:
        try:
            self.results.append(self._function())
        except Exception as error:
            self._errors.append(error)
        except BaseException as error:
            self._errors.append(self._if_killed or error)
            raise
        finally:
            self.finished.set()

    def outcome(self) -> T:
        """Return or raise as the function did. Ask only once, when it has finished."""
        if self._errors:
            raise self._errors.pop()  # kept, it would form a cycle with its traceback
        return self.results[0]


class IOHub:
    """A gevent hub, which other threads can hand work to. Make it on the hub's own thread."""

    # Not the loop's own `run_callback_threadsafe`: on libev that changes the count of active
    # watchers while the loop, which runs without the GIL, changes it too. A lost update ends in
    # a false LoopExit. Sending to an async watcher is all that another thread may do to a loop.
    __slots__ = ("hub", "thread", "_calls", "_wakeup")

    def __init__(self) -> None:
        self.hub: Hub = gevent.get_hub()
        self.thread = thread_id()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._wakeup: Any = self.hub.loop.async_(ref=False)
        self._wakeup.start(self._run_calls)

    def close(self) -> None:
        self._wakeup.stop()

    def is_current(self) -> bool:
        """Whether the caller shares the hub's thread, and so may touch what lives there."""
        return self.thread == thread_id()

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Have the hub call `function`, which must not block. One thread's calls keep order."""
        if self.thread == thread_id():
            self.hub.loop.run_callback(function, *args)
        else:
            self._calls.append((function, args))
            self._wakeup.send()

    def _run_calls(self) -> None:
        try:
            for _ in range(len(self._calls)):
                function, args = self._calls.popleft()
                self.hub.loop.run_callback(function, *args)
        finally:
            if self._calls:  # Ctrl-C must not strand them
                self._wakeup.send()

    def spawn(self, function: Callable[..., object], *args: Any) -> None:
        """Start a greenlet on the hub, from anywhere. A forked child kills its copy."""
        if self.is_current():
            _spawn(function, args)
        else:
            self.call_soon(_spawn, function, args)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function` in a greenlet of its own on the hub, and return or raise as it does.

        If the caller is killed or timed out, the function still runs to its end.
        """
        call = Call(partial(function, *args))
        main_hub()
        self.spawn(call.perform)
        call.finished.wait()
        return call.outcome()


class _Process:
    """All that a forked child must not inherit."""

    def __init__(self, main_thread: int) -> None:
        self.pid = os.getpid()
        self.main_thread = main_thread
        self.main: IOHub | None = None
        self.private: IOHub | None = None
        self.starting = native_lock()
        self.greenlets: set[gevent.Greenlet[..., Any]] = set()

    def io_hub_of(self, hub: Hub) -> IOHub | None:
        if self.main is not None and self.main.hub is hub:
            return self.main
        return self.private if self.private is not None and self.private.hub is hub else None


_process = _Process(gevent.hub.MAIN_THREAD_IDENT)  # type: ignore[attr-defined]
_fork_hooks: list[Callable[[], object]] = []
_tracers_before: dict[int, Any] = {}  # for each thread that is forking


def io_hub(io_thread: bool = False) -> IOHub:
    """The hub on which to open sockets now. `io_thread` insists on the private thread."""
    main = main_hub()
    if main is not None and not io_thread:
        return main
    if sys.is_finalizing():  # a `__del__`, say, which would wait in vain
        raise Closed("the program has ended, and its threads run no more")
    with _process.starting:
        if _process.private is None:
            _process.private = _start_private_hub()
        return _process.private


def main_hub() -> IOHub | None:
    """The main thread's hub, in a patched process whose main thread has used amqpg.

    Until it has, nothing says that its hub runs; and a pool thread's hub stops between jobs.
    """
    process = _process
    if (
        process.main is None
        and thread_id() == process.main_thread
        and monkey.is_module_patched("socket")
    ):
        process.main = IOHub()
    return process.main


def _start_private_hub() -> IOHub:
    made: list[IOHub | Exception] = []
    ready = native_lock()
    ready.acquire()

    def serve() -> None:
        try:
            made.append(IOHub())
        except Exception as error:  # out of descriptors, say
            made.append(error)
            return
        finally:
            ready.release()
        while True:
            Signal().wait()

    start_native_thread(serve)
    ready.acquire()
    if isinstance(made[0], Exception):
        raise made[0]
    return made[0]


def spawn_worker(function: Callable[[], object]) -> None:
    """Run code that may block: in a greenlet when patched, else in a daemon thread."""
    main = main_hub()
    if main is None:
        start_native_thread(function)
    else:
        main.spawn(function)


def start_native_thread(function: Callable[[], object]) -> None:
    """Start a real daemon thread, whether the process is patched already, later or never."""
    _start_thread(function, ())


def call_elsewhere(
    start: Callable[[Callable[[], None]], None],
    function: Callable[[], T],
    timeout: float | None = None,
) -> T:
    """Return or raise as `function` does, run by `spawn_worker` or `start_native_thread`."""
    call = Call(function, InterruptedError("the call was killed"))
    try:
        start(call.perform)
    except RuntimeError:  # Python 3.12 starts no thread during the flush at exit
        call.perform()
    if not call.finished.wait(timeout):
        raise TimeoutError
    return call.outcome()


def let_others_run() -> None:
    """Give this thread's other greenlets and its sockets a turn, if it has any."""
    hub = get_hub_if_exists()
    if hub is not None and hub is not getcurrent():
        gevent.sleep(1e-9)  # sleep(0) polls the sockets only once in dozens of calls


def seconds_until(deadline: float) -> float:
    """What is left of a deadline on the monotonic clock."""
    return max(0.0, deadline - time.monotonic())


def _spawn(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    greenlet = gevent.spawn(function, *args)
    _process.greenlets.add(greenlet)
    greenlet.rawlink(_process.greenlets.discard)


def after_fork_in_child(function: Callable[[], object]) -> None:
    """Call `function` in every forked child, once `io_hub` there has forgotten the parent's."""
    _fork_hooks.append(function)


def _begin_fork() -> None:
    """See that the child starts afresh before any of the parent's greenlets runs in it.

    Fork hooks that were registered before ours run first, and some yield, as OpenTelemetry's does.
    So until ours has run, this thread's switches between greenlets are watched too.
    """
    if thread_id() not in _tracers_before:
        _tracers_before[thread_id()] = settrace(_on_switch)


def _on_switch(event: Any, greenlets: Any) -> None:
    if (tracer := _tracers_before.get(thread_id())) is not None:
        tracer(event, greenlets)
    if os.getpid() != _process.pid:
        _end_fork(greenlets[0])


def _end_fork(forking: object = None) -> None:
    if thread_id() in _tracers_before:
        settrace(_tracers_before.pop(thread_id()))
    if os.getpid() != _process.pid:
        _tracers_before.clear()
        _start_afresh(getcurrent() if forking is None else forking)


def _start_afresh(forking: object) -> None:
    global _process
    inherited, _process = _process, _Process(thread_id())
    for function in _fork_hooks:
        function()
    # Threads do not survive a fork, but the forking thread's greenlets do.
    hub = get_hub_if_exists()
    for greenlet in list(inherited.greenlets):
        if greenlet.parent is hub and greenlet is not forking:
            greenlet.kill(block=False)


class _HaltsPrivateHub:
    """Stops the private thread for good when Python lets go of it, after the last exit hook.

    Python ends a daemon thread that wakes during the exit, but an event loop's callback that comes
    after the interpreter has gone is a segmentation fault. An exit hook would be too early, since
    one that was registered before it may still publish.
    """

    def __del__(self) -> None:
        if _process.private is not None:
            halted, never = native_lock(), native_lock()
            halted.acquire()
            never.acquire()

            def halt() -> None:
                halted.release()
                never.acquire()

            _process.private.call_soon(halt)
            _process.private = None
            halted.acquire(True, _HALT_TIMEOUT)


atexit.register(id, _HaltsPrivateHub())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_begin_fork, after_in_parent=_end_fork, after_in_child=_end_fork)
