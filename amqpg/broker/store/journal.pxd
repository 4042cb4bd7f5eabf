cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.fifo cimport Fifo
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.admission cimport Admission
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.unsynced cimport Unsynced


@cython.final
cdef class Journal:
    cdef readonly object segments, space, workers, reclaimer, sequencer, cache
    cdef readonly Budget budget
    cdef readonly Admission admission
    cdef readonly long long commits
    cdef public bint changed, closing, held
    cdef object _store, _loop, _catalog, _on_flush, _writer, _linger, _grace
    cdef Unsynced _unsynced
    cdef long long _awaited
    cdef list _touched, _definitions, _waiters
    cdef Commit _writing
    cdef long long _clock_origin
    cdef bint _due, _hold_delays_seal, _review_due

    cpdef touch(self, object recorder)
    cpdef count(self, Entry entry, Message message)
    cpdef review_soon(self)
    @cython.locals(unsealed=Fifo)
    cpdef _review(self)
    @cython.locals(entry=Entry, message=Message)
    cdef _confirm(self)
    cpdef _soon(self)
    cdef _write(self, Commit commit)
    cdef _end_commit(self, Commit commit)
