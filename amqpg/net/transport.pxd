cimport cython

cdef long long _LARGE_READ, _LARGE_PART
cdef object getcurrent
cdef bint _CAN_GATHER


@cython.final
cdef class Transport:
    cdef object _socket, _hub, _loop, _readable, _writable, _heartbeats, _reader
    cdef list _parts, _unsent
    cdef bint _flushing, _awaits_room
    cdef int _silent_ticks
    cdef double _starved_at, _starved_until
    cdef long long _written_at_tick
    cdef public object cipher, error, on_drain
    cdef readonly long long pending, written, received

    cpdef bytes read(self, long long last_frame_size=*, long long most=*)
    @cython.locals(data=bytes)
    cdef bytes _receive(self, size)
    cpdef write(self, data)
    @cython.locals(size=Py_ssize_t)
    cpdef write_all(self, list pieces)
    cdef _count(self, Py_ssize_t size)
    cdef _flush(self)
    @cython.locals(parts=list)
    cdef bint _take(self) except -1
    @cython.locals(unsent=list, sent=Py_ssize_t, whole=Py_ssize_t)
    cdef _send(self)
