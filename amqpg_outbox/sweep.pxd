cimport cython

from amqpg_outbox.row cimport Row
