cimport cython

from amqpg.broker.model.consumers cimport Consumer, Consumers
from amqpg.broker.model.subqueue cimport Subqueue
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.model.services cimport Services


@cython.final
cdef class Queue:
    cdef readonly object spec, options, owner, incoming
    cdef readonly bint deleted, survives_restart
    cdef readonly Consumers consumers
    cdef readonly long long count, size, unacked, published, delivered, acked
    cdef object _vhost, _backlog, _front_timer, _idle_timer, _used_at
    cdef Services _services
    cdef long long _ttl, _max_length, _max_bytes
    cdef int _max_priority
    cdef bint _drops_head
    cdef list _subqueues, _waiting

    @cython.locals(subqueue=Subqueue, size=Py_ssize_t)
    cpdef int offer(self, Message message) except -1
    cpdef bint would_overflow(self, long long count, long long size) except -1
    @cython.locals(subqueue=Subqueue, entry=Entry, discards=int)
    cpdef advance(self)
    @cython.locals(subqueue=Subqueue)
    cdef Subqueue _front_subqueue(self)
    @cython.locals(ttl=cython.longlong, deadline=cython.longlong)
    cdef _reason_to_discard(self, Message front)
    cdef Entry _take(self, Subqueue subqueue)
    cdef bint _deliver_from(self, Subqueue subqueue) except -1
    cdef Entry _hand_out(self, Subqueue subqueue)
    @cython.locals(subqueue=Subqueue)
    cpdef ack(self, Entry entry)
    cpdef requeue(self, Entry entry)
    cpdef wake(self, Consumer consumer)
