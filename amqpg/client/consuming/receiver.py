"""The wire on which deliveries must be settled, and the record of those that are not yet."""

from __future__ import annotations

from amqpg.client.channel_context import ChannelContext
from amqpg.client.wire.channel import WireCallbacks, WireChannel
from amqpg.codec import methods
from amqpg.codec.content import frame_ack
from amqpg.errors import Error

ACK, REQUEUE, REJECT, REJECT_AND_REQUEUE = range(4)


class Receiver(WireCallbacks):
    __slots__ = (
        "context",
        "wire",
        "unsettled",
        "_io",
        "_unwritten",
        "_withheld",
        "_closes_when_settled",
    )

    def __init__(self, context: ChannelContext, wire: WireChannel) -> None:
        self.context = context
        self.wire = wire
        #: Whoever pops a tag, on any thread, has the sole right to settle it.
        self.unsettled: dict[int, bool] = {}
        self._io = context.services.io
        # Deliveries whose ack or nack is not written yet, even if it has left `unsettled`.
        self._unwritten = 0
        # Those among them that are to be requeued, but not yet.
        self._withheld: list[int] = []
        self._closes_when_settled = False

    def listen(self) -> None:
        self.wire.callbacks = self
        self.context.receivers.add(self)

    def expect_settlement(self, tag: int) -> None:
        self.unsettled[tag] = True
        self._unwritten += 1

    def settle(self, tag: int, how: int) -> bool:
        """From any thread."""
        if not self.unsettled.pop(tag, False):
            return False
        self.send(tag, how)
        return True

    def send(self, tag: int, how: int) -> None:
        """Settle a tag that the caller has popped from `unsettled`. From any thread."""
        if self._io.is_current():
            self._write(tag, how)
        elif self.wire.error is None:
            self._io.call_soon(self._write, tag, how)

    def _write(self, tag: int, how: int) -> None:
        wire = self.wire
        if wire.error is not None:
            return
        if how == REQUEUE and self._withholds_requeues():
            self._withheld.append(tag)
        else:
            frame = frame_ack(wire.number, tag) if how == ACK else _frame(wire.number, tag, how)
            connection = wire.connection
            connection.transport.write(frame)
            self._unwritten -= 1
        if self._closes_when_settled and not self.is_holding:
            self.close()

    def _withholds_requeues(self) -> bool:
        return False

    @property
    def is_holding(self) -> bool:
        """Whether the program has yet to settle something."""
        return self._unwritten > len(self._withheld)

    def close_when_settled(self) -> None:
        self._closes_when_settled = True
        if not self.is_holding:
            self.close()

    def close(self) -> None:
        """Give back all that is unsettled, and close the wire.

        The close alone would requeue it too, but count against a quorum queue's delivery limit.
        """
        wire = self.wire
        if wire.error is None:
            nack_all = methods.BasicNack(0, multiple=True, requeue=True)
            wire.connection.transport.write(nack_all.frame(wire.number))
            wire.close()

    def on_close(self, error: Error) -> None:
        self.unsettled.clear()
        self.context.receivers.discard(self)


def _frame(channel: int, tag: int, how: int) -> bytes:
    if how == REQUEUE:  # RabbitMQ 4.3 drops what is rejected too often, not what is nacked
        return methods.BasicNack(tag, requeue=True).frame(channel)
    return methods.BasicReject(tag, how == REJECT_AND_REQUEUE).frame(channel)
