"""What was published to a group and what came back. A broken promise is an AssertionError."""

import struct
from array import array

_HEAD = struct.Struct(">BIB")


class Account:
    """A group's messages are numbered from 0. The broker's lives are numbered from 1."""

    def __init__(self, index, group):
        self.life = 0
        self.confirmed = 0
        self._index = index
        self._sizes = array("I")
        self._persistent = bytearray()
        #: For each queue, the life in which each message was last delivered, and last acked.
        self._delivered = {queue: array("H") for queue in group.queues}
        self._acked = {queue: array("H") for queue in group.queues}
        #: The confirmed messages that have yet to be acked, from the queue or as dead letters.
        self.owed = {queue: set() for queue in group.queues}

    def new_message(self, size, persistent):
        number = len(self._sizes)
        self._sizes.append(size)
        self._persistent.append(persistent)
        for lives in (*self._delivered.values(), *self._acked.values()):
            lives.append(0)
        return number, self._body(number)

    def _body(self, number):
        head = _HEAD.pack(self._index, number, number % 251)
        return head * (self._sizes[number] // len(head))

    def note_confirm(self, number):
        self.confirmed += 1
        for queue, owed in self.owed.items():
            if not self._acked[queue][number]:
                owed.add(number)

    def note_delivery(self, queue, message, is_dead_letter):
        number = _HEAD.unpack_from(message.body)[1]
        what = f"message {number} of {queue.name}"
        assert message.body == self._body(number), f"{what} is damaged, or another group's"
        assert self._acked[queue][number] != self.life, f"{what} came again after its ack"
        if not is_dead_letter:
            again = self._delivered[queue][number]
            assert message.method.redelivered or not again, f"{what} came again unmarked"
            self._delivered[queue][number] = self.life
        return number

    def note_ack(self, queue, number):
        self._acked[queue][number] = self.life
        self.owed[queue].discard(number)

    def note_kill(self):
        for queue, owed in self.owed.items():
            self.owed[queue] = {number for number in owed if queue.keeps(self._persistent[number])}

    def debts(self):
        return {queue.name: sorted(owed) for queue, owed in self.owed.items() if owed}
