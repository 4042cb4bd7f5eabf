cimport cython

from amqpg.broker.store.ranges cimport first_from


@cython.final
cdef class Slots:
    cdef readonly object positions, addresses, lengths

    cpdef extend(self, positions, addresses, lengths)
    @cython.locals(at=Py_ssize_t, low=Py_ssize_t, high=Py_ssize_t, taken=Slots)
    cpdef Slots take(self, list bounds)
    cdef Py_ssize_t _find(self, long long position, Py_ssize_t low) except -1
    cdef _delete(self, Py_ssize_t low, Py_ssize_t high)
    cdef _spelt_out(self)


@cython.final
cdef class Index:
    cdef readonly list blocks

    @cython.locals(blocks=list, low=Py_ssize_t, high=Py_ssize_t)
    cpdef extend(self, positions, addresses, lengths)
    @cython.locals(blocks=list, block=Slots, removed=Slots, at=Py_ssize_t, high=Py_ssize_t)
    cpdef Slots remove(self, list bounds)
    @cython.locals(block=Slots, at=Py_ssize_t)
    cpdef Slots look_up(self, list positions, long long size)
