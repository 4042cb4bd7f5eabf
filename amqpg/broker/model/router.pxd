cimport cython

from amqpg.broker.model.exchange cimport Binding, Exchange
from amqpg.broker.model.queue cimport Queue

cdef long long _SPARE_ROUTES, _QUEUES_PER_ROUTE, _MISSES_PER_ROUTE
cdef object _UNREAD, _NO_HEADERS


@cython.final
@cython.freelist(8)
cdef class Route:
    cdef readonly bytes address
    cdef readonly Exchange exchange
    cdef readonly object key
    cdef readonly long long version
    cdef list queues


@cython.locals(route=Route, start=Py_ssize_t)
cdef Route _new_route(bytes address, Exchange exchange, long long version)


@cython.final
cdef class Router:
    cdef dict _exchanges, _queues, _routes
    cdef Exchange _last_exchange
    cdef bytes _last_name
    cdef long long _weight, _misses
    cdef readonly long long version

    @cython.locals(route=Route, exchange=Exchange, room=cython.longlong)
    cpdef Route route(self, bytes address)
    @cython.locals(name=bytes)
    cdef Exchange _exchange_of(self, bytes address)
    @cython.locals(exchange=Exchange, repeatable=bint, found=list, reached=dict)
    cpdef list find(self, Route route, message, list more_keys, pause=*)
    @cython.locals(binding=Binding, matched=list)
    cdef list _destinations(self, Exchange exchange, key, list more_keys, properties, pause)


@cython.locals(queue=Queue)
cdef bint _is_deleted(destination) except -1
