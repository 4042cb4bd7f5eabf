cimport cython


@cython.locals(result=list)
cpdef list merged(bounds)


@cython.final
cdef class Ranges:
    cdef list _bounds
    cdef Py_ssize_t _merged

    cpdef add(self, bounds)
    cpdef list bounds(self)
