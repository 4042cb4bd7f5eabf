cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.message cimport Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.messages cimport stored_length

cdef long long _REVIEW_BYTES, _PLACEMENT_BYTES, ENTRY_COST


@cython.final
cdef class Journal:
    cdef readonly object segments, space, workers, reclaimer, sequencer, cache
    cdef readonly Budget budget
    cdef readonly long long commits
    cdef public bint changed, closing
    cdef object _store, _io, _loop, _path, _catalog, _on_flush, _stall, _logged, _writer
    cdef object _linger, _recheck
    cdef list _touched, _definitions, _waiters
    cdef Message _last_message
    cdef Commit _writing
    cdef long long _clock_origin, _appended, _entries, _room, _writing_size, _writing_cost
    cdef bint _due, _held, _hold_delays_seal

    cpdef touch(self, object recorder)
    @cython.locals(size=cython.longlong)
    cpdef count(self, Message message, bint recorded)
    cpdef _soon(self)
    cdef _write(self, Commit commit)
    cdef _end_commit(self, Commit commit)
    cdef _assess(self)
    cdef _update_congestion(self)
    cdef bint _is_behind(self) except -1
