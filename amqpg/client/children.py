"""The moments at which a multiprocessing child must flush, since it runs no exit hook.

A `Process` leaves by `os._exit`. A `Pool` kills its workers when its `with` block ends, so each
must have flushed before it reports a task as done. multiprocessing has no public hook for that. A
SIGTERM handler would do harm: it makes `terminate` hang on a worker that is busy in C code.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def watch_child(at_exit: Callable[[], None], after_task: Callable[[], None]) -> None:
    """If this process is such a child, have it call these. Call this once in a process."""
    module: Any = sys.modules.get("multiprocessing.process")
    if module is None:
        return
    child = module.current_process()
    if getattr(child, "_inheriting", False):  # it is still importing what it is going to run
        bootstrap = module.BaseProcess._bootstrap

        def watch_and_run(run: Callable[[], None]) -> None:
            watch_child(at_exit, after_task)
            run()

        def wrap_run(process: Any, *args: object) -> object:  # a subclass has its own `run`
            module.BaseProcess._bootstrap = bootstrap
            process.run = partial(watch_and_run, process.run)
            return bootstrap(process, *args)

        module.BaseProcess._bootstrap = wrap_run
    elif module.parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, at_exit, exitpriority=0)
        pool = sys.modules.get("multiprocessing.pool")
        if pool is not None and getattr(child, "_target", None) is pool.worker:
            results = child._args[1]
            results._wlock = _CallFirst(after_task, results._wlock or contextlib.nullcontext())


class _CallFirst:
    """Stands in for the lock that a pool's worker takes to send a result."""

    def __init__(self, function: Callable[[], None], lock: Any) -> None:
        self._function = function
        self._lock = lock

    def __enter__(self) -> None:
        self._function()
        self._lock.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.__exit__(*exc_info)
