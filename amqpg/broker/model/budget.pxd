cimport cython


@cython.final
cdef class Budget:
    cdef public long long ready, taken, uncommitted
    cdef public long long cache_limit, spill_limit, taken_limit, unwritten_limit, uncommitted_limit
