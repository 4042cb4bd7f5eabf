cimport cython

cdef Py_ssize_t _WEIGHT


cdef class Confirmation:
    cdef public long long sequence
    cdef public bint done, _seen
    cdef public object _counted_in
    cdef object _error, _outcomes
    cdef list _waiters

    cdef bint _wait(self, timeout) except -1
    cdef _wake(self)


@cython.final
cdef class Publish(Confirmation):
    cdef readonly bint is_awaited
    cdef readonly object exchange, is_wanted
    cdef readonly bytes route, header, body
    cdef readonly Py_ssize_t size
    cdef readonly double deadline
    cdef public object wire
    cdef object _parked

    cpdef Py_ssize_t empty(self) except -1
    cpdef end(self, error)
    cpdef park(self)
