cimport cython


@cython.locals(result=list)
cpdef list merged(bounds)


@cython.final
cdef class Ranges:
    cdef object _bounds
    cdef list _added

    cpdef add(self, bounds)
    @cython.locals(added=list, at=Py_ssize_t, low=Py_ssize_t, high=Py_ssize_t)
    cpdef bounds(self)
