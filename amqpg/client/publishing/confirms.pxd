cimport cython

from amqpg.client.publishing.confirmation cimport Publish


@cython.final
cdef class Confirms:
    cdef readonly dict messages
    cdef unsigned long long _next_tag, _oldest_tag, _unsorted_tag
    cdef dict _groups, _sorted

    cpdef add(self, Publish message)
    @cython.locals(freed=Py_ssize_t, last=cython.ulonglong)
    cpdef Py_ssize_t settle(self, unsigned long long tag, bint multiple, bint acked) except -1
    @cython.locals(message=Publish)
    cdef Py_ssize_t _settle_one(self, tag, bint acked) except -1
