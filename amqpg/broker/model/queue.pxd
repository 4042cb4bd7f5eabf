cimport cython

from amqpg.broker.model.burials cimport Burials
from amqpg.broker.model.consumers cimport Consumer, Consumers
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.model.services cimport Services
from amqpg.broker.model.subqueue cimport Subqueue
from amqpg.broker.model.traffic cimport Traffic


@cython.final
cdef class Queue:
    cdef readonly object spec, options, owner, incoming
    cdef public object policy
    cdef readonly long long consumer_timeout
    cdef readonly bint deleted, survives_restart, keeps_transient
    cdef readonly Consumers consumers
    cdef readonly Traffic traffic
    cdef readonly long long count, size, unacked, published, delivered, acked
    cdef public int getters, paused
    cdef public bint abandoned
    cdef object _vhost, _backlog, _priorities, _front_timer, _idle_timer, _used_at
    cdef Services _services
    cdef Burials _burials
    cdef long long _ttl, _max_length, _max_bytes, _asked_at
    cdef int _max_priority
    cdef bint _drops_head
    cdef list _subqueues
    cdef dict _watchers

    @cython.locals(subqueue=Subqueue, size=Py_ssize_t, outcome=int)
    cpdef int offer(self, Message message) except -1
    cpdef bint would_overflow(self, long long count, long long size) except -1
    cpdef bint is_behind(self) except -1
    @cython.locals(subqueue=Subqueue, entry=Entry, delivered=bint, in_memory=bint)
    cpdef advance(self)
    @cython.locals(subqueue=Subqueue)
    cdef Subqueue _front_subqueue(self)
    @cython.locals(ttl=cython.longlong, deadline=cython.longlong)
    cdef _reason_to_discard(self, Entry front)
    cdef bint _is_wanted(self) except -1
    cdef bint _may_put_off_expiry(self) except -1
    @cython.locals(excess=bint)
    cdef _read_front(self, Subqueue subqueue, bint is_known)
    @cython.locals(entry=Entry)
    cdef Entry _take(self, Subqueue subqueue, bint to_deliver)
    cdef bint _deliver_from(self, Subqueue subqueue) except -1
    cdef Entry _hand_out(self, Subqueue subqueue)
    @cython.locals(subqueue=Subqueue)
    cpdef ack(self, Entry entry, bint is_final)
    @cython.locals(subqueue=Subqueue)
    cpdef requeue(self, Entry entry)
    @cython.locals(subqueue=Subqueue)
    cdef _discard(self, Entry entry, reason)
    cpdef wake(self, Consumer consumer)
