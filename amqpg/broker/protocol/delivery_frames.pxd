cimport cython

from amqpg.broker.model.message cimport Message

cdef long long _LARGE_BODY
cdef object END, _pack_start


@cython.final
@cython.no_gc
cdef class DeliveryFrames:
    cdef object _channel
    cdef Py_ssize_t _most_in_frame
    cdef bytearray _to_address, _to_header, _to_body
    cdef unsigned long long _method_size, _tag, _header_size, _body_size

    @cython.locals(size=Py_ssize_t)
    cpdef bint is_small(self, Message message) except -1
    cpdef bytes joined(self, unsigned long long tag, bint redelivered, Message message, bytes header)
    @cython.locals(step=Py_ssize_t)
    cpdef list in_pieces(
        self, unsigned long long tag, bint redelivered, Message message, bytes header
    )
    @cython.locals(start=bytearray, size=Py_ssize_t, method_size=cython.ulonglong)
    cdef _mend(
        self,
        unsigned long long tag,
        bint redelivered,
        Py_ssize_t address_size,
        unsigned long long header_size,
        unsigned long long body_size,
    )


@cython.locals(rest=cython.ulonglong)
cdef unsigned long long _replace(
    bytearray data, Py_ssize_t last, unsigned long long old, unsigned long long new
) except? 0
