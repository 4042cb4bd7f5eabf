cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.message cimport Message
from amqpg.broker.store.messages cimport stored_length

cdef long long _PAGING_BYTES, _PLACEMENT_BYTES, ENTRY_COST


@cython.final
cdef class Admission:
    cdef object _store, _io, _path, _segments, _space, _worker, _seal_soon, _logged, _recheck
    cdef Budget _budget
    cdef Message _last_message, _last_acked
    cdef public object stall
    cdef public long long writing_size
    cdef readonly long long appended, room
    cdef readonly bint has_transient
    cdef long long _entries, _writing_cost
    cdef bint _has_recorded, _is_writing, _closing

    @cython.locals(size=cython.longlong)
    cpdef add(self, Message message, bint recorded)
    @cython.locals(size=cython.longlong)
    cpdef discount(self, Message message)
    cpdef begin_commit(self)
    cpdef end_commit(self)
    cpdef assess(self)
    cpdef update_congestion(self)
    @cython.locals(budget=Budget)
    cdef bint _is_behind(self) except -1
    cpdef keep_reserve(self)
