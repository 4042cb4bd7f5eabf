cimport cython

from amqpg_outbox.ledger cimport Ledger
from amqpg_outbox.row cimport Row


@cython.final
cdef class Courier:
    cdef readonly long long delivered
    cdef public object progress
    cdef object _sink, _settings, _labels, _database, _leases, _sweep, _balance_due, _depth
    cdef Ledger _ledger
    cdef bint _sink_works

    @cython.locals(row=Row, delivered=Py_ssize_t)
    cdef list _publish_wave(self, list lanes)
