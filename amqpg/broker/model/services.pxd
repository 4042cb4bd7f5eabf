cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.emitter cimport Emitter
from amqpg.broker.model.scheduler cimport Scheduler


@cython.final
cdef class Services:
    cdef public object store, timers, max_queue_length
    cdef readonly Emitter events
    cdef readonly Scheduler scheduler
    cdef readonly Budget budget
    cdef public long long published, delivered, acked
    cdef object _atomic
