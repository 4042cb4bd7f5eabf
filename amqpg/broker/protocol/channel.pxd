cimport cython

from amqpg.broker.protocol.deliveries cimport Deliveries
from amqpg.broker.protocol.client cimport Client
from amqpg.broker.protocol.publisher cimport Publisher
from amqpg.codec.frames cimport FrameParser
from amqpg.codec.tables cimport read_long_long

cdef int METHOD, HEADER, BODY
cdef bytes _PUBLISH, _ACK


@cython.final
cdef class Channel:
    cdef readonly Client client
    cdef readonly object number
    cdef readonly object traffic
    cdef readonly Deliveries deliveries
    cdef readonly Publisher publisher
    cdef public object last_queue
    cdef public bint global_qos, has_declared
    cdef readonly bint closing

    @cython.locals(publisher=Publisher, kind=int, payload=bytes)
    cpdef bint on_frame(self, FrameParser frame) except -1
