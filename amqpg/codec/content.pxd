cimport cython

from amqpg.codec.tables cimport encode_short_string

cdef object _pack_header_start, _pack_start, _pack_next, _pack_ack
cdef bytes _PUBLISH, _ACK
cdef Py_ssize_t _PROPERTIES_AT

cpdef list frame_publish(channel, bytes route, bytes header, bytes body, long long frame_max)
cpdef read_short_string(bytes data, Py_ssize_t at)

@cython.locals(flags=int, at=Py_ssize_t)
cpdef read_headers(bytes header)
