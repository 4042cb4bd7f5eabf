cimport cython

from amqpg.broker.model.message cimport Entry


cdef class Consumer:
    cdef public object tag, priority
    cdef public bint exclusive, registered, in_line

    cpdef bint has_room(self) except -1
    cpdef deliver(self, Entry entry)


@cython.final
cdef class Consumers:
    cdef readonly dict all
    cdef bint _single_active
    cdef dict _by_priority
    cdef list _lines

    cpdef line_up(self, Consumer consumer)
    @cython.locals(consumer=Consumer)
    cpdef Consumer take_turn(self)
    cpdef bint any_has_room(self) except -1
    @cython.locals(consumer=Consumer)
    cdef _line_with_room(self)
