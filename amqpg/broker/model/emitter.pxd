cimport cython


@cython.final
cdef class Emitter:
    cdef object _post
    cdef readonly object wanted
    cdef readonly bint active
