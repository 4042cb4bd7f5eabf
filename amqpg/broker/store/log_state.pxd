cimport cython

from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.index cimport Index
from amqpg.broker.store.messages cimport stored_length
from amqpg.broker.store.ranges cimport Ranges


@cython.final
cdef class LogState:
    cdef public object queue, priority
    cdef readonly Index index
    cdef readonly Ranges gone
    cdef public bint durable
    cdef public long long placed_below, keeps_below, delivered_below
    cdef public dict returns
    cdef bytes _summary

    cpdef bint keeps(self, long long position, bint persistent) except -1
    @cython.locals(entry=Entry, message=Message, offset="long long", length=Py_ssize_t)
    cpdef place(self, list entries, Commit commit, long long start)
    cpdef settle(self, list bounds)
    cpdef bytes progress(self, list bounds, dict returns)
