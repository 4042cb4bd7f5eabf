cimport cython

from amqpg.client.publishing.confirmation cimport Publish
from amqpg.client.publishing.confirms cimport Confirms
from amqpg.client.publishing.encoding cimport encode_header
from amqpg.client.publishing.buffer cimport PublishBuffer
from amqpg.client.wire.connection cimport WireConnection
from amqpg.client.wire.channel cimport WireCallbacks, WireChannel
from amqpg.codec.content cimport frame_publish

cdef long long OVERHEAD, _HIGH_WATER


cdef class Publisher(WireCallbacks):
    cdef readonly object services, outcomes
    cdef readonly PublishBuffer buffer
    cdef public WireChannel wire
    cdef bint _confirm, _republish, _is_pump_due, _is_held, _is_preparing
    cdef object _on_return, _closing, _requests, _timer
    cdef Confirms _confirms
    cdef double _timer_deadline

    @cython.locals(message=Publish)
    cdef Publish _submit(
        self, exchange, bytes route, bytes body, properties, timeout, bint wait, is_wanted
    )
    @cython.locals(wire=WireChannel, connection=WireConnection)
    cdef bint _goes_straight_out(self, exchange, Py_ssize_t header_size) except -1
    cdef Publish _await(self, Publish message)
    @cython.locals(message=Publish, wire=WireChannel, freed=Py_ssize_t)
    cdef bint _write_queued(self) except -1
    @cython.locals(connection=WireConnection)
    cdef WireChannel _wire_for(self, Publish message)
    @cython.locals(connection=WireConnection, frame_max=cython.longlong)
    cdef _write(self, WireChannel wire, Publish message)
