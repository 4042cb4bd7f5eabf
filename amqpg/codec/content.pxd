cimport cython

from amqpg.codec.tables cimport (
    decode_table, encode_short_string, encode_table, short_string_end, sized_end
)

cdef object _pack_header_start, _pack_start, _pack_next, _pack_ack
cdef bytes _PUBLISH, _ACK
cdef Py_ssize_t _PROPERTIES_AT
cdef int _TABLE, _OCTETS, _TIMESTAMP

cpdef list frame_publish(channel, bytes route, bytes header, bytes body, long long frame_max)
cpdef bytes frame_ack(channel, tag)
cpdef read_short_string(bytes data, Py_ssize_t at)

@cython.locals(flags=int, earlier=int, size=Py_ssize_t, at=Py_ssize_t)
cpdef read_property(bytes header, int flag)
cdef Py_ssize_t _property_end(bytes header, Py_ssize_t at, int flag) except -1
cpdef read_headers(bytes header)
