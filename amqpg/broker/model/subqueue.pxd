cimport cython

from amqpg.broker.model.message cimport Entry, Message


cdef class Subqueue:
    cdef public object fresh
    cdef public list returned
    cdef public long long next_position, count, size

    cpdef bint append(self, Message message) except -1
    cpdef Entry peek(self)
    @cython.locals(entry=Entry)
    cpdef Entry take(self)
    cpdef put_back(self, Entry entry)
    cpdef forget(self, Entry entry)
