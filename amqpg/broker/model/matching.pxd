cimport cython

cdef int STEPS_PER_PAUSE


@cython.final
cdef class _Trie:
    cdef readonly dict children, bindings
