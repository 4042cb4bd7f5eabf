cimport cython

from amqpg.broker.model.message cimport Message
from amqpg.broker.model.queue cimport Queue
from amqpg.broker.model.router cimport Route, Router
from amqpg.broker.model.services cimport Services
from amqpg.broker.model.traffic cimport ChannelTraffic
from amqpg.broker.protocol.client cimport Client
from amqpg.broker.protocol.confirms cimport Confirms
from amqpg.broker.protocol.header_summary cimport HeaderSummary
from amqpg.codec.assembly cimport Assembly
from amqpg.codec.frames cimport FrameParser
from amqpg.codec.tables cimport short_string_end

cdef int METHOD, HEADER, BODY, ACCEPTED, UNSYNCED, REFUSED, BEHIND, OFFERS_AT_ONCE
cdef list _NO_KEYS
cdef bytes _REPLY_PREFIX


@cython.final
cdef class Publisher:
    cdef readonly int expects
    cdef public Confirms confirms
    cdef public object transaction, reply_key
    cdef readonly ChannelTraffic traffic
    cdef Client _client
    cdef object _number, _permitted, _give_way, _registry, _revision
    cdef Router _router
    cdef unsigned long long _max_size
    cdef bytes _method, _address
    cdef bint _mandatory, _checks_keys
    cdef Route _route
    cdef HeaderSummary _summary
    cdef Assembly _body
    cdef long long _arrived

    @cython.locals(size=Py_ssize_t, end=Py_ssize_t, chars=cython.p_const_char)
    cpdef on_publish(self, bytes payload)
    cpdef on_header(self, bytes payload)
    cpdef on_body(self, FrameParser frame)
    cdef _end_arrival(self)
    @cython.locals(route=Route, summary=HeaderSummary, message=Message, queues=list, outcome=int)
    cdef _publish(self, bytes body)
    @cython.locals(route=Route)
    cdef Route _find_route(self)
    @cython.locals(services=Services, outcome=int)
    cpdef int enqueue(self, Message message, list queues, bint mandatory) except -1
    @cython.locals(queue=Queue)
    cpdef bint store_refuses(self, Message message, list queues) except -1


@cython.locals(queue=Queue, outcome=int)
cdef int _offer(Message message, list queues) except -1
