cimport cython

from amqpg.broker.model.message cimport Message

cdef Py_ssize_t _HEADER_SIZE


cpdef Py_ssize_t stored_length(Message message) except -1
@cython.locals(address=bytes, header=bytes, blind_keys=bytes)
cpdef encode_message(Message message, list parts)
cpdef bint is_sound(stored) except -1
@cython.locals(message=Message, header_at=Py_ssize_t, keys_at=Py_ssize_t, body_at=Py_ssize_t)
cpdef Message decode_message(object stored)
