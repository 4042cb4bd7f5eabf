cimport cython

from amqpg.broker.model.consumers cimport Consumer
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.model.queue cimport Queue
from amqpg.broker.model.services cimport Services
from amqpg.broker.model.traffic cimport ChannelTraffic
from amqpg.broker.protocol.client cimport Client
from amqpg.broker.protocol.delivery_frames cimport DeliveryFrames
from amqpg.net.transport cimport Transport

cdef long long PREFETCH_UNDER_PRESSURE

cdef class Deliveries


cdef class WireConsumer(Consumer):
    cdef readonly Deliveries deliveries
    cdef public object arguments
    cdef readonly Queue queue
    cdef readonly bint no_ack
    cdef bint oversized
    cdef public long long prefetch
    cdef readonly long long held
    cdef DeliveryFrames frames

    @cython.locals(deliveries=Deliveries, client=Client, is_full=bint)
    cpdef bint has_room(self) except -1
    @cython.locals(deliveries=Deliveries, message=Message)
    cpdef deliver(self, Entry entry)
    cpdef wake(self)


@cython.final
cdef class Deliveries:
    cdef readonly Client client
    cdef readonly object number, timeouts
    cdef readonly dict consumers
    cdef public long long prefetch, shared_prefetch
    cdef readonly bint released
    cdef public object transaction, direct_reply
    cdef long long held, _last_tag, _lowest_tag, _timeout
    cdef dict _unsettled
    cdef ChannelTraffic _traffic
    cdef object over_prefetch, _retry

    @cython.locals(transport=Transport)
    cpdef write(self, DeliveryFrames frames, Message message, bytes header, bint redelivered)
    @cython.locals(services=Services, queue=Queue, timeout=cython.longlong, is_get=bint)
    cdef track(self, WireConsumer consumer, Entry entry)
    @cython.locals(entry=Entry, consumer=WireConsumer, queue=Queue)
    cpdef ack(self, tag, bint multiple)
    @cython.locals(services=Services, entry=Entry, consumer=WireConsumer, queue=Queue)
    cdef _apply(self, dict entries, kind, bint requeue, dict consumers)
    @cython.locals(services=Services)
    cdef bint may_hold_more(self) except -1
    @cython.locals(services=Services)
    cdef bint may_send_ahead(self) except -1
    @cython.locals(consumer=WireConsumer)
    cdef WireConsumer _free(self, Entry entry)


@cython.locals(consumer=WireConsumer)
cpdef long long _timeout_of(Entry entry) except -1
