cimport cython

from amqpg.broker.model.message cimport Entry


@cython.final
cdef class Fifo:
    cdef list _entries
    cdef Py_ssize_t _start
    cdef readonly Py_ssize_t count

    cpdef append(self, Entry entry)
    cpdef Entry first(self)
    cpdef Entry last(self)
    cpdef Entry pop_first(self)
    cpdef Entry pop_last(self)
