"""Whether a topology can be declared, found out before any change, and the error if not."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from amqpg.broker.model.arguments import (
    check_same_exchange,
    check_same_queue,
    queue_options,
    with_default_type,
)
from amqpg.broker.model.exchange import Binding, Exchange
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.model.vhost import PREDECLARED, check_not_default
from amqpg.codec.replies import Reply
from amqpg.errors import BrokerError

log = logging.getLogger("amqpg.broker")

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


class Rehearsal:
    """Goes through the declarations of `wanted`, and notes what they would add or run into.

    `queue_types` has each vhost's default. With `keeps_existing`, a queue or an exchange that
    exists with other arguments is left as it is, and is no problem.
    """

    def __init__(
        self,
        wanted: Topology,
        existing: Topology,
        queue_types: Mapping[str, str],
        keeps_existing: bool,
        pause: Pause,
    ) -> None:
        self.additions = Topology()
        self.problems: list[str] = []
        self._queue_types = queue_types
        self._keeps_existing = keeps_existing
        self._exchanges = {(s.vhost, s.name): s for s in paced(existing.exchanges, pause)}
        self._queues = {(s.vhost, s.name): s for s in paced(existing.queues, pause)}
        steps: list[tuple[list[Any], Callable[[Any], None]]] = [
            (wanted.exchanges, self._exchange),
            (wanted.queues, self._queue),
            (wanted.bindings, self._binding),
        ]
        for specs, rehearse in steps:
            for spec in paced(specs, pause):
                if spec.vhost not in queue_types:
                    self.problems.append(
                        f"vhost {spec.vhost!r} is used, but is not among the vhosts"
                    )
                    continue
                try:
                    rehearse(spec)
                except Refusal as refusal:
                    self.problems.append(f"{title(spec)}: {refusal.detail}")

    def _exchange(self, spec: ExchangeSpec) -> None:
        Exchange(spec)
        existing = self._exchanges.setdefault((spec.vhost, spec.name), spec)
        if existing is spec:
            self.additions.exchanges.append(spec)
        else:
            self._compare(check_same_exchange, existing, spec)

    def _queue(self, spec: QueueSpec) -> None:
        existing = self._queues.get((spec.vhost, spec.name))
        spec = with_default_type(spec, self._queue_types[spec.vhost], existing)
        queue_options(spec)
        if existing is None:
            self._queues[spec.vhost, spec.name] = spec
            self.additions.queues.append(spec)
        elif existing.exclusive:
            raise Refusal(Reply.RESOURCE_LOCKED, "a client has it as an exclusive queue")
        else:
            self._compare(check_same_queue, existing, spec)

    def _compare(self, check: Callable[[Any, Any], None], existing: Any, spec: Any) -> None:
        try:
            check(existing, spec)
        except Refusal as refusal:
            if not self._keeps_existing:
                remedy = "delete it, or make the definitions agree with it"
                raise Refusal(refusal.code, f"{refusal.detail}; {remedy}") from None
            log.warning("definitions: leaving it as it is: %.600r", refusal.detail)

    def _binding(self, spec: BindingSpec) -> None:
        check_not_default(spec.source)
        source = self._find_exchange(spec.vhost, spec.source)
        queue = self._queues.get((spec.vhost, spec.destination))
        if source is None or not (spec.to_exchange or (queue and not queue.exclusive)):
            # Nothing could pass it. An export lists the bindings of exclusive queues, for one.
            text = "definitions: skipping the binding from %r to %r, since vhost %r has no such %s"
            lacking = "queue" if source else "exchange"
            log.warning(text, spec.source, spec.destination, spec.vhost, lacking)
            return
        if spec.to_exchange:
            check_not_default(spec.destination)
            if self._find_exchange(spec.vhost, spec.destination) is None:
                hint = "RabbitMQ leaves internal exchanges out of its export"
                raise Refusal(Reply.NOT_FOUND, f"no exchange '{spec.destination}' ({hint})")
        scratch = Exchange(source)
        binding = Binding(spec, scratch, scratch)
        scratch.matcher.add(binding)  # it may refuse
        scratch.matcher.remove(binding)  # or they would be a cycle
        self.additions.bindings.append(spec)

    def _find_exchange(self, vhost: str, name: str) -> ExchangeSpec | None:
        if name in PREDECLARED:
            return ExchangeSpec(vhost, name, PREDECLARED[name])
        return self._exchanges.get((vhost, name))
