cimport cython

from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.store.commit cimport Commit
from amqpg.broker.store.index cimport Index
from amqpg.broker.store.messages cimport stored_length
from amqpg.broker.store.ranges cimport Ranges, merged


@cython.final
cdef class LogState:
    cdef public object queue, priority
    cdef readonly Index index
    cdef readonly Ranges gone
    cdef public bint durable
    cdef public long long placed_below, delivered_below
    cdef public dict returns
    cdef bytes _summary

    @cython.locals(
        entry=Entry, message=Message, start="long long", offset="long long", length=Py_ssize_t
    )
    cpdef place(self, list entries, Commit commit, object segments)
    cpdef settle(self, list bounds, object segments)
