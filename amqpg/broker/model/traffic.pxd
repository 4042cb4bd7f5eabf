cimport cython


@cython.final
cdef class Traffic:
    cdef public long long publish, publish_out, confirm, return_unroutable, drop_unroutable
    cdef public long long deliver, deliver_no_ack, get, get_no_ack, get_empty, redeliver, ack
    cdef public long long expired, dead_lettered, dropped, refused

    cpdef count_delivery(self, bint is_get, bint no_ack, bint redelivered)


@cython.final
cdef class ChannelTraffic:
    cdef readonly Traffic own
    cdef Traffic _vhost

    cpdef count_publish(self, Traffic exchange, bint routed)
    cpdef count_unroutable(self, bint mandatory)
    cpdef count_confirms(self, long long count)
    cpdef count_delivery(self, Traffic queue, bint is_get, bint no_ack, bint again)
    cpdef count_ack(self, Traffic queue)
