cimport cython

from amqpg.client.wire.channel cimport WireChannel
from amqpg.codec.frames cimport FrameParser
from amqpg.net.transport cimport Transport


@cython.final
cdef class WireConnection:
    cdef readonly object address, endpoint, heartbeat, error, ended, blocked
    cdef readonly Transport transport
    cdef readonly long long frame_max
    cdef readonly set exchanges
    cdef FrameParser _parser
    cdef dict _wires, _drain_callbacks
    cdef object _channel_max, _free_numbers, _on_change, _resume
    cdef long long _backlog, _replies_due

    cdef bint _must_pause(self) except -1
    @cython.locals(parser=FrameParser, wires=dict, wire=WireChannel)
    cdef _dispatch(self)
