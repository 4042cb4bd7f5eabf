cimport cython

from amqpg_outbox.row cimport Row


@cython.final
cdef class Ledger:
    cdef object _tables, _database, _retry_delays, _dead, _refused
    cdef list _finished

    cpdef finish(self, Row row)
