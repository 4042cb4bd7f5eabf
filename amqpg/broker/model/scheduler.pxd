cimport cython


@cython.final
cdef class Scheduler:
    cdef object _timers, _due, _turn, _retry
    cdef list _blocked
    cdef long long _steps_left
    cdef double _ends
    cdef readonly bint spent

    cpdef begin_slice(self)
    cpdef bint is_overdue(self) except -1
    cpdef bint spend(self, long long steps) except -1
