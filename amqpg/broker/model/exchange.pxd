cimport cython

from amqpg.broker.model.traffic cimport Traffic


@cython.final
cdef class Exchange:
    cdef readonly object spec, matcher, hash_source, policy, alternate, bindings, incoming
    cdef readonly bint is_default, is_repeatable, reads_properties
    cdef readonly Traffic traffic
    cdef public bint deleted
    cdef public object waiting


@cython.final
cdef class Binding:
    cdef readonly object spec, key, destination
    cdef readonly Exchange source
