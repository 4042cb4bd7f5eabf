cimport cython

from amqpg.broker.model.message cimport Message
from amqpg.broker.store.messages cimport encode_message


@cython.final
cdef class Commit:
    cdef public long long offset, messages_size, first_message, references
    cdef public dict messages, shares
    cdef public list records, waiters
    cdef public object placed

    @cython.locals(end=Py_ssize_t, offset=Py_ssize_t)
    cpdef Py_ssize_t place(self, Message message, Py_ssize_t length) except -1


@cython.locals(message=Message)
cdef tuple _join(list parts, list messages, list records, checksum)
