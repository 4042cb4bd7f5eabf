cimport cython

from amqpg.codec.assembly cimport Assembly
from amqpg.codec.tables cimport read_long_long
from amqpg.codec.frames cimport FrameParser

cdef int METHOD, HEADER, BODY
cdef bytes _DELIVER, _RETURN, _ACK
cdef tuple _WITH_CONTENT, _CONFIRMS


cdef class WireCallbacks:
    pass


@cython.final
cdef class WireChannel:
    cdef readonly object connection, number, released
    cdef public object callbacks, error
    cdef object _requests
    cdef bytes _method, _header
    cdef Assembly _body

    @cython.locals(kind=int, payload=bytes)
    cpdef receive(self, FrameParser frame)
    @cython.locals(method=bytes)
    cdef _complete(self, bytes body)
