"""What reading, checking and writing definitions have in common."""

from __future__ import annotations

from amqpg.broker.model.refusal import describe
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.errors import BrokerError

_MOST_LISTED = 20


def refuse(action: str, problems: list[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        rest = len(problems) - _MOST_LISTED
        listed = "; ".join(problems[:_MOST_LISTED]) + (f"; and {rest} more" if rest > 0 else "")
        raise BrokerError(f"cannot {action}: {listed}")


def title(spec: ExchangeSpec | QueueSpec | BindingSpec) -> str:
    if isinstance(spec, BindingSpec):
        return describe(f"binding from '{spec.source}' to", spec.destination, spec.vhost)
    return describe("queue" if isinstance(spec, QueueSpec) else "exchange", spec.name, spec.vhost)


def is_server_named(queue: QueueSpec) -> bool:
    return queue.name.startswith("amq.")
