cimport cython


@cython.locals(result=list)
cpdef list merged(bounds)
@cython.locals(high=Py_ssize_t, step=Py_ssize_t, size=Py_ssize_t, middle=Py_ssize_t)
cpdef Py_ssize_t first_from(
    object[unsigned long long] numbers, unsigned long long least, Py_ssize_t low
) except -1


@cython.final
cdef class Ranges:
    cdef object _bounds
    cdef list _added

    cpdef add(self, bounds)
    @cython.locals(added=list, at=Py_ssize_t, low=Py_ssize_t, high=Py_ssize_t)
    cpdef bounds(self)
