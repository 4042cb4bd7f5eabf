cimport cython


@cython.final
cdef class Traffic:
    cdef public long long publish, publish_out, confirm, return_unroutable, drop_unroutable
    cdef public long long deliver, deliver_no_ack, get, get_no_ack, get_empty, redeliver, ack

    cpdef void count_delivery(self, bint is_get, bint no_ack, bint redelivered) noexcept
