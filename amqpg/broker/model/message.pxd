cimport cython


@cython.final
@cython.no_gc
cdef class Message:
    cdef object __weakref__
    cdef public bytes address, header, body, blind_keys
    cdef public bint persistent
    cdef public int priority
    cdef public long long ttl, arrived


@cython.final
@cython.freelist(256)
cdef class Entry:
    cdef public Message message, heading
    cdef public object subqueue, consumer
    cdef public long long position, size, arrived, ttl, returns, delivered_at, cost
    cdef public bint redelivered, recorded, listed, stored, taken, acked
