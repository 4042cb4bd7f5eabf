"""Waiting for a condition, so that no test sleeps for a guessed time."""

import inspect
import time


def eventually(condition, timeout=30.0, *, interval=0.01):
    """Poll `condition` until it returns something true, and return that.

    The condition may also assert: its last AssertionError is raised at the deadline.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        last_try = time.monotonic() >= deadline
        try:
            if result := condition():
                return result
        except AssertionError:
            if last_try:
                raise
        if last_try:
            raise AssertionError(f"still {result!r} after {timeout} s: {_describe(condition)}")
        time.sleep(interval)


def _describe(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
