cimport cython

cdef long long _LIMIT


@cython.final
cdef class Burials:
    cdef public long long waiting
    cdef long long _done, _credit

    cpdef bint are_many(self) except -1
    cpdef bint hold_up_publishers(self) except -1
    cpdef count_publish(self)
    cpdef bint count_one(self) except -1
