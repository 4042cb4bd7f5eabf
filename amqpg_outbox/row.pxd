cimport cython


@cython.final
@cython.no_gc
cdef class Row:
    cdef readonly long long lane, id, size
    cdef public object payload
    cdef readonly object attempts, retry_ms
    cdef object event_id, event_type, event_key, tenant, headers, created_ms

    cpdef envelope(self)
