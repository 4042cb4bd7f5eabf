cimport cython

from amqpg.broker.model.fifo cimport Fifo
from amqpg.broker.model.message cimport Entry, Message


cdef class Subqueue:
    cdef public Fifo fresh
    cdef public list returned
    cdef public long long next_position, count, size, taken
    cdef public bint awaited

    cpdef bint append(self, Message message) except -1
    cpdef Entry front(self)
    @cython.locals(entry=Entry)
    cpdef Entry take(self, bint to_deliver)
    cpdef put_back(self, Entry entry)
    cpdef ack(self, Entry entry)
    cpdef forget(self, Entry entry)
    cpdef load(self)
    cpdef evict(self, Entry entry)
    cpdef shelve(self, Entry entry)


cpdef push(list heap, Entry entry)
@cython.locals(lower=Entry, other=Entry, size=Py_ssize_t, hole=Py_ssize_t, child=Py_ssize_t)
cpdef Entry pop_lowest(list heap)
@cython.locals(parent=Entry, above=Py_ssize_t)
cdef _rise(list heap, Py_ssize_t hole, Entry entry)
