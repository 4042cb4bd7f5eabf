"""A virtual host: its exchanges, queues and bindings, and the rules for changing them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import islice

from amqpg.broker.model.arguments import (
    DELAYED,
    check_same_exchange,
    check_same_queue,
    queue_options,
    with_default_type,
)
from amqpg.broker.model.dead_letters import DeadLetters
from amqpg.broker.model.exchange import Binding, Exchange, binding_key
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.policies import Policies
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.registry import Registry
from amqpg.broker.model.router import Router
from amqpg.broker.model.scheduler import STEPS_PER_LOOK, Task
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import (
    DELAY_QUEUE,
    BindingSpec,
    ExchangeSpec,
    QueueSpec,
    Remainder,
    Topology,
)
from amqpg.broker.model.timers import Timer
from amqpg.broker.model.traffic import Traffic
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

    def __init__(self, name: str, services: Services, registry: Registry) -> None:
        self.name = name
        self.services = services
        self.deleted = False
        self.traffic = Traffic()
        self._registry = registry
        self._policies = Policies(registry, name)
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, Queue] = {}
        self.router = Router(self.exchanges, self.queues)
        self.dead_letters = DeadLetters(self.router, services)
        self.dead_letter = self.dead_letters.post
        self._exclusive: dict[object, set[Queue]] = {}
        #: Deleted queues that have yet to dead-letter some messages, oldest first.
        self.remainders: dict[Queue, None] = {}
        #: Deleted queues and exchanges that may still have bindings.
        self._deleted: list[Exchange | Queue] = []
        self._unbinding = Timer(services.timers, self.unbind_deleted)
        for exchange, kind in PREDECLARED.items():
            spec = ExchangeSpec(name, exchange, kind, internal="rabbitmq" in exchange)
            self._add_exchange(Exchange(spec))

    def restore(self, recovered: Topology) -> None:
        """Take this host's share of what the store recovered."""
        for exchange in recovered.exchanges:
            if exchange.vhost == self.name:
                self._add_exchange(Exchange(exchange))
        for queue in recovered.queues:
            if queue.vhost == self.name and not queue.delays_for:
                self._add_queue(queue, None)
        for binding in recovered.bindings:
            if binding.vhost == self.name:
                self._binding(binding, None).attach()
        for remainder in recovered.remainders:
            if remainder.vhost == self.name:
                self._restore_remainder(remainder)

    def _restore_remainder(self, remainder: Remainder) -> None:
        backlog, waiting = self.services.store.open_remainder(remainder)
        spec = QueueSpec(self.name, remainder.name)
        queue = Queue(self, self.services, spec, queue_options(spec), None, backlog)
        queue.destroy()
        if queue.dying:
            self.remainders[queue] = None
            self.dead_letters.restore(queue, waiting)
        else:
            queue.release()

    def resume(self) -> None:
        """Go on with dead letters, and with what fell due while the broker was stopped."""
        self.dead_letters.start()
        waiting = [each.waiting for each in self.exchanges.values() if each.waiting is not None]
        for queue in [*self.queues.values(), *waiting]:
            queue.advance()

    def _not_found(self, kind: str, name: str) -> Refusal:
        return Refusal(Reply.NOT_FOUND, f"no {describe(kind, name, self.name)}")

    def remove_everything(self, pause: Pause) -> None:
        for queue in paced(self.queues.values(), pause):
            if not queue.deleted:
                self.remove_queue(queue)
        for queue in paced(self.remainders, pause):  # no later host of this name may inherit them
            self.end_remainder(queue)
        for exchange in paced(self.exchanges.values(), pause):
            if not exchange.deleted and exchange.spec.name not in PREDECLARED:
                self._remove_exchange(exchange)
        for exchange in self.exchanges.values():  # the predeclared may be bound to each other
            exchange.deleted = True
            self._deleted.append(exchange)
        while self.unbind_deleted():
            pause()
        self._unbinding.close()

    # Policies and limits

    @property
    def default_queue_type(self) -> str:
        return str(self._registry.entry("vhosts", self.name).get("default_queue_type"))

    def check_room_for(self, new: list[QueueSpec]) -> None:
        limit = self._registry.limit("vhost_limits", self.name, "max-queues")
        if len(self.queues) + len(new) > limit:
            text = f"queue limit in vhost '{self.name}' ({limit}) is reached"
            raise Refusal(
                Reply.PRECONDITION_FAILED, f"cannot declare queue '{new[-1].name}': {text}"
            )

    def follow_policies(self, pause: Pause) -> bool:
        """Apply the policies anew if they have changed. Return whether a consumer time-out has."""
        timeouts_changed = False
        if self._policies.refresh():
            for exchange in paced(self.exchanges.values(), pause):
                self._apply_exchange_policy(exchange)
            for queue in paced(self.queues.values(), pause):
                before = queue.options
                if not queue.deleted and self._apply_queue_policy(queue):
                    timeouts_changed |= queue.options.consumer_timeout != before.consumer_timeout
                    self.services.scheduler.defer(queue.advance)
        return timeouts_changed

    def _apply_queue_policy(self, queue: Queue) -> bool:
        """Return whether its policy has changed."""
        spec, before = queue.spec, queue.options
        policy = self._policies.matching(spec.name, "quorum" if before.quorum else "classic")
        if policy == queue.policy:
            return False
        queue.policy = policy
        queue.set_options(policy.applied_to(queue_options(spec), spec.arguments))
        if queue.options.expires != before.expires:
            queue.renew()
        return True

    def _apply_exchange_policy(self, exchange: Exchange) -> None:
        if exchange.spec.name:
            exchange.set_policy(self._policies.matching(exchange.spec.name, "exchange"))
        self.router.forget_routes()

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
        if spec.durable:
            self.services.store.add_exchange(spec)
        self._add_exchange(exchange)

    def _add_exchange(self, exchange: Exchange) -> None:
        self.exchanges[exchange.spec.name] = exchange
        self._apply_exchange_policy(exchange)
        if exchange.spec.type == DELAYED:
            spec = QueueSpec(self.name, DELAY_QUEUE + exchange.spec.name, exchange.spec.durable)
            options = replace(queue_options(spec), dead_letter_exchange=exchange.spec.name)
            exchange.waiting = Queue(self, self.services, spec, options, None)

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
        if exchange.waiting is not None:
            exchange.waiting.destroy()
            exchange.waiting.release()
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
        existing = self.queues.get(spec.name)
        spec = with_default_type(spec, self.default_queue_type, existing.spec if existing else None)
        if existing is None:
            return self._add_queue(spec, client if spec.exclusive else None)
        queue = self.queue(spec.name, client)
        if queue.spec.exclusive != spec.exclusive:
            raise _locked(queue)
        check_same_queue(queue.spec, spec)
        queue.abandoned = False
        queue.renew()
        return queue

    def _add_queue(self, spec: QueueSpec, owner: object) -> Queue:
        queue = Queue(self, self.services, spec, queue_options(spec), owner)
        self._apply_queue_policy(queue)
        self.queues[spec.name] = queue
        self.router.forget_routes()
        if owner is not None:
            self._exclusive.setdefault(owner, set()).add(queue)
        return queue

    def remove_queue(self, queue: Queue) -> None:
        del self.queues[queue.spec.name]
        self._exclusive.get(queue.owner, set()).discard(queue)
        if queue.incoming:
            self._deleted.append(queue)
        self._after_removal()
        queue.destroy()
        if queue.dying:
            self.remainders[queue] = None
            queue.leave_remainder(partial(self.dead_letters.waiting_of, queue))
        else:
            queue.release()

    def end_remainder(self, queue: Queue) -> None:
        if queue in self.remainders:
            del self.remainders[queue]
            queue.release()

    def remove_exclusive_queues(self, client: object) -> Task:
        while owned := self._exclusive.get(client):
            yield from owned.pop().abandon()
            self.services.scheduler.spend(STEPS_PER_LOOK)
            if owned:
                yield None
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
