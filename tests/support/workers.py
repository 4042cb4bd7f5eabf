"""What an xdist worker needs to run these tests."""

import _thread
import math
import time

from execnet.gateway_base import MainThreadOnlyExecModel


class _PolledEvent:
    def __init__(self):
        self._is_set = False

    def set(self):
        self._is_set = True

    def clear(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def wait(self, timeout=None):
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._is_set and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._is_set


def use_native_locks():
    """Tests come from a native thread that predates the patching, through a queue made after it.

    That queue's lock and event would be gevent's, which do not work across threads.
    """
    MainThreadOnlyExecModel.RLock = _thread.RLock
    MainThreadOnlyExecModel.Event = _PolledEvent


def sendable(data):
    """Escape lone surrogates, which tests feed to logs, and on which a worker dies."""
    if isinstance(data, str):
        return data.encode("utf-8", "backslashreplace").decode()
    if isinstance(data, dict):
        return {key: sendable(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(sendable, data))
    return data
