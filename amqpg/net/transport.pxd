cimport cython


@cython.final
cdef class Transport:
    cdef object _socket, _loop, _readable, _writable, _heartbeats, _reader, _unsent
    cdef list _parts
    cdef bint _flushing
    cdef int _silent_ticks
    cdef double _starved_at, _starved_until
    cdef long long _written_at_tick
    cdef public object cipher, error, on_drain
    cdef readonly long long pending, written, received

    cdef bytes _receive(self, size)
    cpdef write(self, data)
    @cython.locals(size=Py_ssize_t)
    cpdef write_all(self, list pieces)
    cdef _count(self, Py_ssize_t size)
    cdef _flush(self)
    @cython.locals(parts=list)
    cdef bint _take(self) except -1
    @cython.locals(sent=Py_ssize_t)
    cdef _send(self)
