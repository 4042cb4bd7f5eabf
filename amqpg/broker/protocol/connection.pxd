cimport cython

from amqpg.broker.model.scheduler cimport Scheduler
from amqpg.broker.protocol.channel cimport Channel
from amqpg.broker.protocol.client cimport Client
from amqpg.codec.frames cimport FrameParser

cdef long long REPLY_BUFFER
cdef int METHOD


@cython.final
cdef class Connection:
    cdef readonly Client client
    cdef readonly dict channels
    cdef readonly object greenlet
    cdef object _context, _reason
    cdef bint _released
    cdef FrameParser _parser

    @cython.locals(
        client=Client, parser=FrameParser, channel=Channel, number=int, scheduler=Scheduler
    )
    cdef _read_frames(self)
    @cython.locals(data=bytes)
    cdef bytes _read(self)
