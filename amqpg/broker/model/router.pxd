cimport cython

from amqpg.broker.model.traffic cimport Traffic


@cython.final
cdef class Route:
    cdef readonly bytes address
    cdef readonly object exchange, key
    cdef readonly long long version
    cdef readonly Traffic traffic
    cdef list queues


@cython.final
cdef class Router:
    cdef dict _exchanges, _queues, _routes
    cdef long long _weight
    cdef readonly long long version

    @cython.locals(route=Route, middle=Py_ssize_t)
    cpdef Route route(self, bytes address)
    cpdef list find(self, Route route, message, list more_keys, pause=*)
    cdef list _destinations(self, exchange, key, list more_keys, properties, pause)
