cimport cython

from amqpg.broker.model.services cimport Services
from amqpg.net.transport cimport Transport


@cython.final
cdef class Client:
    cdef readonly object context, id, host, peer, connected_at
    cdef readonly Services services
    cdef readonly Transport transport
    cdef public object local_address
    cdef public object user, name, product, mechanism, properties, capabilities, vhost, permits
    cdef public long long frame_max, channel_max, heartbeat, now, replies, oversized, uncommitted
    cdef public bint opened, closing, alarmed, blocked, has_published, has_recorded
    cdef public bint holds_something
    cdef readonly set slow_callers, _await_drain
    cdef bint _gone, _awaits_safety
    cdef long long _tasks
    cdef readonly list owed_confirms
    cdef readonly object stalled
    cdef object _changed, _deadline

    cpdef bint has_unsafe_publishes(self) except -1
    cpdef reply(self, bytes frames)
    cpdef end_batch(self)
    cpdef count_oversized(self, long long size)
    cpdef begin_slice(self)
    cpdef give_way(self)
    cpdef wake(self)
