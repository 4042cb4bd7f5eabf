cimport cython

from amqpg.codec.tables cimport check_table, short_string_end


@cython.final
cdef class HeaderSummary:
    cdef int _max_depth
    cdef readonly bytes header, user_id
    cdef readonly unsigned long long body_size
    cdef readonly bint persistent, may_have_copies, wants_direct_reply
    cdef readonly int priority
    cdef readonly long long ttl

    @cython.locals(end=Py_ssize_t, at=Py_ssize_t, flags=int, flag=int)
    cpdef read(self, bytes header)
    @cython.locals(end=Py_ssize_t)
    cdef Py_ssize_t _read_property(
        self, int flag, bytes header, Py_ssize_t at, Py_ssize_t limit
    ) except -1
