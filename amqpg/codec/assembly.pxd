cimport cython

from amqpg.codec.frames cimport FrameParser


@cython.final
cdef class Assembly:
    cdef readonly unsigned long long missing
    cdef list _pieces
    cdef object _buffer

    cpdef begin(self, unsigned long long size)
    cpdef bytes add(self, FrameParser frame)
    cpdef clear(self)
