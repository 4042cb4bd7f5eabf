cimport cython

from amqpg.broker.model.fifo cimport Fifo
from amqpg.broker.model.message cimport Entry


@cython.final
cdef class Unsynced:
    cdef readonly Fifo sealed, unsealed
    cdef readonly long long added
    cdef Py_ssize_t _cut
    cdef object _waiters

    cpdef add(self, Entry entry)
    cpdef wait(self, callback)
    cpdef bint are_safe(self, long long count) except -1
    cpdef cut(self)
    cpdef drop_sealed(self)
    @cython.locals(sealed=Fifo, unsealed=Fifo)
    cpdef Entry pop_acked(self)
    cpdef confirm(self)
