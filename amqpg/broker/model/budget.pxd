cimport cython


@cython.final
cdef class Budget:
    cdef public long long ready, taken, uncommitted, uncommitted_bytes
    cdef public long long cache_limit, spill_limit, taken_limit, uncommitted_limit
    cdef public long long unwritten_limit, unwritten_entries_limit, unsent_limit, delivery_buffer
    cdef public long long unparsed_limit, read_size, arriving_limit, oversized, oversized_limit
