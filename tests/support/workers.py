"""Lets an xdist worker run in a monkey-patched process.

A worker gets its tests from a native thread that predates the patching, through a queue that is
made after it. That queue's lock and event would be gevent's, which do not work across threads.
"""

import _thread
import time

from execnet.gateway_base import MainThreadOnlyExecModel


class _PolledEvent:
    def __init__(self):
        self._is_set = False

    def set(self):
        self._is_set = True

    def clear(self):
        self._is_set = False

    def wait(self):
        while not self._is_set:
            time.sleep(0.002)


def use_native_locks():
    MainThreadOnlyExecModel.RLock = _thread.RLock
    MainThreadOnlyExecModel.Event = _PolledEvent
