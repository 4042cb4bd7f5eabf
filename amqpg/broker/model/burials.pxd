cimport cython

cdef long long _LIMIT


@cython.final
cdef class Burials:
    cdef public long long waiting, done
    cdef long long _credit

    cpdef bint are_many(self) except -1
    cpdef bint hold_up_publishers(self) except -1
    cpdef count_publish(self)
    cpdef bint count_one(self) except -1
