cimport cython

cdef object _pack_start
cdef long long _LARGE_FRAME


@cython.final
cdef class FrameParser:
    cdef public long long frame_max, missing
    cdef readonly unsigned int size
    cdef readonly int kind, channel
    cdef readonly bytes payload
    cdef readonly list views
    cdef bytes _data
    cdef Py_ssize_t _at
    cdef list _pieces

    cpdef feed(self, bytes data)

    @cython.locals(data=bytes, chars=cython.p_const_char, at=Py_ssize_t, end=Py_ssize_t)
    cpdef bint advance(self) except -1
    @cython.locals(kind=int, size=cython.longlong)
    cdef _read_start(self, bytes data, Py_ssize_t at)
