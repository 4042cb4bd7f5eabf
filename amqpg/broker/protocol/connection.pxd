cimport cython

from amqpg.broker.protocol.channel cimport Channel
from amqpg.broker.protocol.link cimport Link
from amqpg.codec.frames cimport FrameParser

cdef long long REPLY_BUFFER


@cython.final
cdef class Connection:
    cdef readonly Link link
    cdef readonly dict channels
    cdef object _context, _reason
    cdef FrameParser _parser

    @cython.locals(link=Link, parser=FrameParser, channel=Channel)
    cdef _read_frames(self)
