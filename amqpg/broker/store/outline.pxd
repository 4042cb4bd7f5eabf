cimport cython


@cython.final
cdef class Outline:
    cdef bytes _first
    cdef list _chunks
    cdef bytearray _last

    cpdef add(self, position, size, arrived, ttl)
