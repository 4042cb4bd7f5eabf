cimport cython

from amqpg.client.publishing.confirmation cimport Publish


@cython.final
cdef class PublishBuffer:
    cdef readonly object messages
    cdef readonly long long sequence
    cdef readonly double first_deadline
    cdef object _on_added, _lock, _spare, _waiting, _closed

    cpdef bint add(self, Publish message) except -1
    cdef _admit(self, Publish message)
    cpdef free(self, Py_ssize_t size)
