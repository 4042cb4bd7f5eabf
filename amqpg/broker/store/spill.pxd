cimport cython

from amqpg.broker.model.message cimport Entry
from amqpg.broker.store.ledger cimport Ledger


@cython.final
cdef class Spill:
    cdef Ledger _ledger
    cdef object _negated

    cpdef bint precedes(self, list returned) except -1
    @cython.locals(ledger=Ledger, entry=Entry, restorable=bint)
    cpdef list absorb(self, list returned)
