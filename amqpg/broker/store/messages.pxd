cimport cython

from amqpg.broker.model.message cimport Message


cpdef Py_ssize_t stored_length(Message message) except -1
@cython.locals(address=bytes, header=bytes, blind_keys=bytes)
cpdef encode_message(Message message, list parts)
@cython.locals(message=Message)
cpdef Message decode_message(object stored)
