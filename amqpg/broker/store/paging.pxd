cimport cython

from amqpg.broker.model.subqueue cimport Subqueue
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.journal cimport Journal
from amqpg.broker.store.log_state cimport LogState
from amqpg.broker.store.spill cimport Spill

cdef Py_ssize_t _ENTRY_OVERHEAD, _STORED_OVERHEAD

cdef Py_ssize_t _cost(Message message) except -1


cdef class PagedSubqueue(Subqueue):
    cdef public Journal journal
    cdef public LogState log_state
    cdef public long long paged
    cdef object on_loaded, tail, load
    cdef Spill spill
    cdef long long load_from, window, resident, reported, cursor, sealed_cursor, requeued
    cdef long long settled_from, settled_to
    cdef bint touched, progressed
    cdef list unplaced, settled
    cdef dict returns

    @cython.locals(cost=Py_ssize_t, recorded=bint)
    cpdef bint append(self, Message message) except -1
    cpdef Entry peek(self)
    @cython.locals(entry=Entry)
    cpdef Entry take(self)
    cpdef put_back(self, Entry entry)
    cpdef forget(self, Entry entry)
    cdef _settle(self, long long start, long long stop)
    cdef _close_range(self)
    cdef _progress(self)
    cdef _touch(self)
    cdef bint _awaits_spill(self, Spill spill) except -1
    @cython.locals(entry=Entry)
    cdef list _entries(self, object slots, list messages)
    @cython.locals(log_state=LogState, journal=Journal, entries=list)
    cpdef seal(self, Commit commit)
    cpdef drop_changes(self)
    cdef _report_memory(self)
