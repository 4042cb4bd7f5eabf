cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.fifo cimport Fifo
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.messages cimport stored_length
from amqpg.broker.store.unsynced cimport Unsynced

cdef long long _PAGING_BYTES, _PLACEMENT_BYTES, ENTRY_COST


@cython.final
cdef class Journal:
    cdef readonly object segments, space, workers, reclaimer, sequencer, cache
    cdef readonly Budget budget
    cdef readonly long long commits
    cdef public bint changed, closing, held
    cdef object _store, _io, _loop, _path, _catalog, _on_flush, _stall, _logged, _writer
    cdef object _linger, _recheck, _grace
    cdef Unsynced _unsynced
    cdef long long _awaited
    cdef list _touched, _definitions, _waiters
    cdef Message _last_message, _last_acked
    cdef Commit _writing
    cdef long long _clock_origin, _appended, _entries, _room, _writing_size, _writing_cost
    cdef bint _due, _hold_delays_seal, _has_transient, _review_due

    cpdef touch(self, object recorder)
    @cython.locals(size=cython.longlong)
    cpdef count(self, Entry entry, Message message)
    @cython.locals(message=Message, size=cython.longlong)
    cdef _discount(self, Entry entry)
    cpdef review_soon(self)
    @cython.locals(unsealed=Fifo)
    cpdef _review(self)
    @cython.locals(entry=Entry)
    cdef _confirm(self)
    cpdef _soon(self)
    cdef _write(self, Commit commit)
    cdef _end_commit(self, Commit commit)
    cdef _assess(self)
    cdef _update_congestion(self)
    cdef bint _is_behind(self) except -1
