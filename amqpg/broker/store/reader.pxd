cimport cython

from amqpg.broker.store.messages cimport decode_message, is_sound

cdef Py_ssize_t _READ_SIZE, _READ_COUNT, _SHARED_FROM
