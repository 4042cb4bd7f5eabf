cimport cython


@cython.final
cdef class Services:
    cdef public object store, timers, events, max_queue_length
    cdef public long long published, delivered, acked
