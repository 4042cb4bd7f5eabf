cimport cython

from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.index cimport Slots
from amqpg.broker.store.journal cimport Journal
from amqpg.broker.store.log_state cimport LogState
from amqpg.broker.store.ranges cimport merged


@cython.final
cdef class Changes:
    cdef Py_ssize_t appended
    cdef bint recorded, progressed, needs_seal
    cdef list settled
    cdef dict returns


@cython.final
cdef class Recorder:
    cdef readonly Journal journal
    cdef public object on_emptied, on_idle
    cdef LogState log_state
    cdef object pager
    cdef list unplaced, removing
    cdef Changes changes, sealing
    cdef long long settled_from, settled_to, sealed_below, unlisted

    @cython.locals(changes=Changes)
    cpdef add(self, Entry entry, Message message)
    cpdef note_early_ack(self, Entry entry)
    @cython.locals(entry=Entry, unplaced=list)
    cdef _drop_unlisted(self)
    cpdef forget(self, Entry entry)
    cpdef settle(self, long long start, long long stop)
    cdef _extend(self, long long start, long long stop)
    @cython.locals(settled=list)
    cdef _close_range(self)
    @cython.locals(changes=Changes)
    cdef Changes _progress(self)
    @cython.locals(changes=Changes)
    cpdef Changes touch(self)
    cdef Changes _changes(self)
    @cython.locals(changes=Changes)
    cpdef bint cut(self) except -1
    @cython.locals(changes=Changes, some=list, entries=list, entry=Entry)
    cpdef bint place(self, Commit commit) except -1
    @cython.locals(changes=Changes, log_state=LogState, removed=Slots, returns=dict)
    cpdef bint apply_progress(self, Commit commit) except -1
