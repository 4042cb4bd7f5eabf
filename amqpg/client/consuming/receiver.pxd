cimport cython

from amqpg.client.wire.channel cimport WireCallbacks, WireChannel
from amqpg.client.wire.connection cimport WireConnection
from amqpg.codec.content cimport frame_ack


cdef class Receiver(WireCallbacks):
    cdef readonly object context, _io
    cdef readonly WireChannel wire
    cdef readonly dict unsettled
    cdef public list _withheld
    cdef Py_ssize_t _unwritten
    cdef bint _closes_when_settled

    cpdef expect_settlement(self, tag)
    cpdef bint settle(self, tag, how) except -1
    cpdef send(self, tag, how)
    @cython.locals(wire=WireChannel, connection=WireConnection)
    cpdef _write(self, tag, how)
