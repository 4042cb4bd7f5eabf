cimport cython

from amqpg.broker.model.message cimport Entry
from amqpg.broker.store.log_state cimport LogState


@cython.final
cdef class Spill:
    cdef LogState _log_state
    cdef object _negated

    cpdef bint precedes(self, list returned) except -1
    @cython.locals(log_state=LogState, entry=Entry, restorable=bint)
    cpdef list absorb(self, list returned)
