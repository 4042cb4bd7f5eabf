cimport cython

from amqpg.client.publishing.confirmation cimport Publish
from amqpg.client.publishing.confirms cimport Confirms
from amqpg.client.publishing.encoding cimport encode_header
from amqpg.client.publishing.buffer cimport SendQueue
from amqpg.client.wire.connection cimport Session
from amqpg.client.wire.channel cimport Listener, Wire
from amqpg.codec.content cimport frame_publish

cdef long long OVERHEAD, _HIGH_WATER


cdef class Publisher(Listener):
    cdef readonly object sockets, outcomes
    cdef readonly SendQueue queue
    cdef public Wire wire
    cdef bint _confirm, _republish, _is_pump_due, _is_held, _is_finishing
    cdef object _on_return, _preparation, _timer
    cdef Confirms _confirms
    cdef double _timer_deadline

    @cython.locals(message=Publish)
    cdef Publish _submit(
        self, exchange, bytes route, bytes body, properties, timeout, bint wait, is_wanted
    )
    @cython.locals(wire=Wire, session=Session)
    cdef bint _goes_straight_out(self, exchange, Py_ssize_t header_size) except -1
    cdef Publish _await(self, Publish message)
    @cython.locals(message=Publish, wire=Wire, freed=Py_ssize_t)
    cdef bint _write_queued(self) except -1
    @cython.locals(session=Session)
    cdef Wire _clear_way(self, Publish message)
    @cython.locals(session=Session, frame_max=cython.longlong)
    cdef _write(self, Wire wire, Publish message)
