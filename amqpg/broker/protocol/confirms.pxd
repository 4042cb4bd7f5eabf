cimport cython

from amqpg.broker.model.traffic cimport ChannelTraffic
from amqpg.broker.protocol.client cimport Client

cdef int REFUSED, UNSYNCED


@cython.final
cdef class Confirms:
    cdef Client _client
    cdef ChannelTraffic _traffic
    cdef object _number, _refused, _waiting
    cdef long long _published, _answered
    cdef bint _in_batch, _batch_is_recorded
    cdef public bint closed

    cpdef add(self, int outcome)
    cdef _answer(self, long long last, bint safe)
    cdef _send(self, bytes method_id, long long tag)
