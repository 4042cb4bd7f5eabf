cimport cython


@cython.final
cdef class Changes:
    cdef public Py_ssize_t appended
    cdef public bint recorded, progressed
    cdef public list settled
    cdef public dict returns
