cimport cython

from amqpg.codec.tables cimport check_value, read_long_long, short_string_end, sized_end

cdef long long NO_TTL
cdef bytes _DIRECT_REPLY


@cython.final
cdef class HeaderSummary:
    cdef int _max_depth
    cdef readonly bytes header, user_id
    cdef readonly unsigned long long body_size
    cdef readonly bint persistent, has_copies, wants_direct_reply
    cdef readonly int priority
    cdef readonly long long ttl

    @cython.locals(end=Py_ssize_t, at=Py_ssize_t, flags=int, flag=int)
    cpdef read(self, bytes header)
    @cython.locals(end=Py_ssize_t)
    cdef Py_ssize_t _read_property(
        self, int flag, bytes header, Py_ssize_t at, Py_ssize_t limit
    ) except -1
    @cython.locals(end=Py_ssize_t, value_at=Py_ssize_t)
    cdef Py_ssize_t _read_table(self, bytes header, Py_ssize_t at, Py_ssize_t limit) except -1
