"""A virtual host: its exchanges, queues and bindings, and the rules for changing them."""

from __future__ import annotations

from itertools import islice

from amqpg.broker.model.arguments import check_same_exchange, check_same_queue, queue_options
from amqpg.broker.model.dead_letters import DeadLetters
from amqpg.broker.model.exchange import Binding, Exchange, binding_key
from amqpg.broker.model.pausing import Pause
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.router import Router
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.model.timers import Timer
from amqpg.codec.replies import Reply

PREDECLARED = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.match": "headers",
    "amq.headers": "headers",
    # RabbitMQ publishes its log and its traces here. Tools bind to them, but we publish nothing.
    "amq.rabbitmq.log": "topic",
    "amq.rabbitmq.trace": "topic",
}

_UNBINDS_AT_ONCE = 250


class VirtualHost:
    """A `client` argument identifies a connection, as the owner of exclusive queues."""

    def __init__(self, name: str, services: Services) -> None:
        self.name = name
        self.services = services
        self.exchanges = {
            exchange: Exchange(ExchangeSpec(name, exchange, kind, internal="rabbitmq" in exchange))
            for exchange, kind in PREDECLARED.items()
        }
        self.queues: dict[str, Queue] = {}
        self.router = Router(self.exchanges, self.queues)
        self.dead_letter = DeadLetters(self.router, services).post
        self._exclusive: dict[object, set[Queue]] = {}
        #: Deleted queues and exchanges that may still have bindings.
        self._deleted: list[Exchange | Queue] = []
        self._unbinding = Timer(services.timers, self.unbind_deleted)

    def restore(self, recovered: Topology) -> None:
        """Take this host's share of what the store recovered."""
        for exchange in recovered.exchanges:
            if exchange.vhost == self.name:
                self.exchanges[exchange.name] = Exchange(exchange)
        for queue in recovered.queues:
            if queue.vhost == self.name:
                self._add_queue(queue, None)
        for binding in recovered.bindings:
            if binding.vhost == self.name:
                self._binding(binding, None).attach()
        for restored in self.queues.values():
            restored.advance()

    def _not_found(self, kind: str, name: str) -> Refusal:
        return Refusal(Reply.NOT_FOUND, f"no {describe(kind, name, self.name)}")

    # Exchanges

    def exchange(self, name: str) -> Exchange:
        if name not in self.exchanges:
            raise self._not_found("exchange", name)
        return self.exchanges[name]

    def declare_exchange(self, spec: ExchangeSpec) -> None:
        check_not_default(spec.name)
        if spec.name not in self.exchanges:
            check_not_reserved("exchange", spec.name)
        exchange = Exchange(spec)
        if spec.name in self.exchanges:
            check_same_exchange(self.exchanges[spec.name].spec, spec)
            return
        self.exchanges[spec.name] = exchange
        self.router.forget_routes()
        if spec.durable:
            self.services.store.add_exchange(spec)

    def delete_exchange(self, name: str, if_unused: bool) -> Exchange | None:
        check_not_default(name)
        if name.startswith("amq."):
            subject = describe("exchange", name, self.name)
            raise Refusal(Reply.ACCESS_REFUSED, f"deletion of system {subject} not allowed")
        exchange = self.exchanges.get(name)
        if exchange is not None:
            if if_unused and exchange.is_in_use():
                raise Refusal(Reply.PRECONDITION_FAILED, f"{exchange} in use")
            self._remove_exchange(exchange)
            self._after_removal()
        return exchange

    def _remove_exchange(self, exchange: Exchange) -> None:
        del self.exchanges[exchange.spec.name]
        exchange.deleted = True
        self._deleted.append(exchange)
        if exchange.spec.durable:
            self.services.store.remove_exchange(exchange.spec)

    # Queues

    def queue(self, name: str, client: object) -> Queue:
        queue = self.queues.get(name)
        if queue is None:
            raise self._not_found("queue", name)
        if queue.owner is not None and queue.owner is not client:
            raise _locked(queue)
        return queue

    def declare_queue(self, spec: QueueSpec, client: object) -> Queue:
        if spec.name not in self.queues:
            return self._add_queue(spec, client if spec.exclusive else None)
        queue = self.queue(spec.name, client)
        if queue.spec.exclusive != spec.exclusive:
            raise _locked(queue)
        check_same_queue(queue.spec, spec)
        queue.renew()
        return queue

    def _add_queue(self, spec: QueueSpec, owner: object) -> Queue:
        queue = Queue(self, self.services, spec, queue_options(spec), owner)
        self.queues[spec.name] = queue
        self.router.forget_routes()
        if owner is not None:
            self._exclusive.setdefault(owner, set()).add(queue)
        return queue

    def remove_queue(self, queue: Queue) -> None:
        del self.queues[queue.spec.name]
        self._exclusive.get(queue.owner, set()).discard(queue)
        self._deleted.append(queue)
        self._after_removal()
        queue.destroy()

    def remove_exclusive_queues(self, client: object, pause: Pause) -> None:
        while owned := self._exclusive.get(client):
            self.remove_queue(owned.pop())
            pause()
        self._exclusive.pop(client, None)

    # Bindings

    def bind(self, spec: BindingSpec, client: object) -> Binding:
        binding = self._binding(spec, client)
        # The same binding may linger from an earlier queue or exchange of the same name.
        for end in (binding.source, *self._deleted):
            if isinstance(end, Exchange) and end.spec.name == spec.source:
                twin = end.bindings.get(binding.key)
                if twin is not None and (end.deleted or twin.destination.deleted):
                    self._detach(twin)
        if binding.key not in binding.source.bindings:
            binding.attach()
            self.router.forget_routes()
            if binding.survives_restart:
                self.services.store.add_binding(spec)
        return binding

    def unbind(self, spec: BindingSpec, client: object) -> Binding | None:
        _check_ends(spec)
        source = self.exchanges.get(spec.source)
        binding = source.bindings.get(binding_key(spec)) if source else None
        if binding is None or binding.destination.deleted:
            return None
        if not spec.to_exchange:
            self.queue(spec.destination, client)  # it may be another's exclusive queue
        self._unbind(binding)
        self._after_removal()
        return binding

    def _binding(self, spec: BindingSpec, client: object) -> Binding:
        _check_ends(spec)
        source = self.exchange(spec.source)
        if spec.to_exchange:
            return Binding(spec, source, self.exchange(spec.destination))
        return Binding(spec, source, self.queue(spec.destination, client))

    def _detach(self, binding: Binding) -> None:
        binding.detach()
        if binding.survives_restart:
            self.services.store.remove_binding(binding.spec)

    def _unbind(self, binding: Binding) -> None:
        self._detach(binding)
        source = binding.source
        if source.spec.auto_delete and not source.bindings and not source.deleted:
            self._remove_exchange(source)

    def _after_removal(self) -> None:
        self.router.forget_routes()
        if not self._unbinding.deadline:
            self.unbind_deleted()

    def unbind_deleted(self) -> bool:
        """Remove a slice of the bindings of what was deleted. Return whether more are left.

        Until then routing passes them over, and so does recovery.
        """
        allowance = _UNBINDS_AT_ONCE
        while self._deleted and allowance > 0:
            end = self._deleted[-1]
            outgoing = end.bindings.values() if isinstance(end, Exchange) else ()
            bindings = list(islice(end.incoming or outgoing, allowance))
            if not bindings:
                self._deleted.pop()
            for binding in bindings:
                self._unbind(binding)
            allowance -= len(bindings)
            self.router.forget_routes()
        if self._deleted:
            self._unbinding.set_by(self.services.timers.clock() + 1)
        return bool(self._deleted)


def check_not_default(exchange: str) -> None:
    if not exchange:
        raise Refusal(Reply.ACCESS_REFUSED, "operation not permitted on the default exchange")


def check_not_reserved(kind: str, name: str) -> None:
    if name.startswith("amq."):
        text = f"{kind} name '{name}' contains reserved prefix 'amq.*'"
        raise Refusal(Reply.ACCESS_REFUSED, text)


def _check_ends(spec: BindingSpec) -> None:
    check_not_default(spec.source)
    if spec.to_exchange:
        check_not_default(spec.destination)


def _locked(queue: Queue) -> Refusal:
    return Refusal(
        Reply.RESOURCE_LOCKED,
        f"cannot obtain exclusive access to locked {queue}. It could be originally declared on "
        "another connection or the exclusive property value does not match that of the original "
        "declaration.",
    )
