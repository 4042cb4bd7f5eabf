cimport cython

from amqpg.broker.model.budget cimport Budget
from amqpg.broker.model.fifo cimport Fifo
from amqpg.broker.model.message cimport Entry, Message
from amqpg.broker.model.subqueue cimport Subqueue, pop_lowest, push
from amqpg.broker.store.log_state cimport LogState
from amqpg.broker.store.outline cimport Outline
from amqpg.broker.store.recording cimport Recorder

cdef long long _MESSAGE_COST, ENTRY_COST

cdef long long _cost(Message message) except -1


cdef class PagedSubqueue(Subqueue):
    cdef readonly LogState log_state
    cdef readonly Recorder recorder
    cdef public long long paged, cursor
    cdef public Outline outline
    cdef public object on_loaded
    cdef Budget budget
    cdef object cache, backlog, reading
    cdef Fifo tail
    cdef list refilled
    cdef long long most_resident
    cdef readonly long long delivered_below
    cdef long long load_from, window, resident, refilled_cost, evicted, sealed_cursor

    @cython.locals(entry=Entry, cost=cython.longlong, budget=Budget)
    cpdef bint append(self, Message message) except -1
    cpdef Entry front(self)
    @cython.locals(entry=Entry, running_low=bint)
    cpdef Entry take(self, bint to_deliver)
    cpdef put_back(self, Entry entry)
    cpdef ack(self, Entry entry)
    cpdef forget(self, Entry entry)
    cpdef evict(self, Entry entry)
    cpdef shelve(self, Entry entry)
    @cython.locals(budget=Budget, tail=Fifo)
    cpdef keep_tail(self)
    cpdef bint needs_writing(self, Entry entry) except -1
    @cython.locals(entry=Entry, budget=Budget, limited=bint, tail=Fifo)
    cpdef on_written(self, list entries)
    @cython.locals(position=cython.longlong)
    cdef _extend(self, slots, list messages)
    @cython.locals(entry=Entry, message=Message)
    cdef _refill(self, list entries, dict messages)
    @cython.locals(entry=Entry)
    cdef bint _sketch(self) except -1
    cdef _page_out(self, Entry entry)
    cdef _page_in(self, Entry entry)
    @cython.locals(entry=Entry, log_state=LogState)
    cdef Entry _stored_entry(self, Message message, long long position)
    @cython.locals(budget=Budget, fits=bint)
    cdef bint _has_room(self, long long cost) except -1
    cdef _charge(self, long long cost)
    cdef _set_cost(self, Entry entry, long long cost)
    cdef _set_refilled(self, list entries, long long cost)
