cimport cython

from amqpg.broker.protocol.deliveries cimport Deliveries
from amqpg.broker.protocol.link cimport Link
from amqpg.broker.protocol.publisher cimport Publisher

cdef int METHOD, HEADER, BODY
cdef bytes _PUBLISH, _ACK
cdef object _unpack_ack


@cython.final
cdef class Channel:
    cdef readonly Link link
    cdef readonly object number
    cdef readonly Deliveries deliveries
    cdef readonly Publisher publisher
    cdef public object last_queue
    cdef readonly bint closing

    @cython.locals(publisher=Publisher)
    cpdef bint on_frame(self, int kind, bytes payload) except -1
