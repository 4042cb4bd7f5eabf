cimport cython

from amqpg.broker.model.message cimport Message
from amqpg.broker.store.commit cimport Commit

cdef long long _REVIEW_BYTES


@cython.final
cdef class Journal:
    cdef public object segments, reader, workers, reclaimer
    cdef public long long resident, commits
    cdef public bint disk_is_low, changed, closing
    cdef public list paging
    cdef public set loading
    cdef object _store, _io, _loop, _path, _max_bytes, _on_flush, _stall, _writer
    cdef object _linger, _recheck
    cdef list _touched, _records, _waiters
    cdef Message _last_message
    cdef Commit _writing
    cdef long long _segment_size, _appended, _room, _writing_size
    cdef bint _due

    cpdef touch(self, object subqueue)
    cpdef count(self, Message message, Py_ssize_t size, bint recorded)
    cpdef _soon(self)
    cdef Commit _gather(self)
    cdef _write(self, Commit commit)
    cdef _assess(self)
    cdef _update_congestion(self)
