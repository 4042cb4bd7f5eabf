"""Changes to exchanges, queues and bindings. One to something durable is synced when it returns."""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Protocol

from amqpg.broker.access.control import Action, Resource
from amqpg.broker.access.permits import Permits
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.model.vhost import VirtualHost, check_not_default, check_not_reserved
from amqpg.codec.replies import Reply


class Actor(Protocol):
    """A user at work in one virtual host. Each method may yield."""

    vhost: VirtualHost
    permits: Permits
    #: What owns the exclusive queues that it may use.
    owner: object

    def permit(self, action: Action, kind: Resource, name: str) -> None: ...

    def note(self, deed: str, *names: str) -> None:
        """Hear of a change that was made. `deed` has a `%r` for each name."""

    def give_way(self) -> None: ...

    def complete(self, task: Task) -> None: ...

    def wait_for_sync(self) -> None: ...


def declare_exchange(actor: Actor, spec: ExchangeSpec) -> None:
    check_not_default(spec.name)
    actor.permit("configure", "exchange", spec.name)
    if isinstance(alternate := spec.arguments.get("alternate-exchange"), str):
        actor.permit("read", "exchange", spec.name)
        actor.permit("write", "exchange", alternate)
    actor.vhost.declare_exchange(spec)
    actor.note("declared exchange %r", spec.name)
    _sync(actor, spec.durable)


def delete_exchange(actor: Actor, name: str, if_unused: bool) -> None:
    actor.permit("configure", "exchange", name)
    _let_dead_letters_pass(actor, name)
    exchange = actor.vhost.delete_exchange(name, if_unused)
    actor.note("deleted exchange %r", name)
    _finish_unbinding(actor)
    _sync(actor, None if exchange is None else exchange.spec.durable)


def declare_queue(actor: Actor, spec: QueueSpec) -> Queue:
    """For an empty name, it makes one up."""
    check_not_reserved("queue", spec.name)
    if not spec.name:
        spec = replace(spec, name=f"amq.gen-{secrets.token_urlsafe(16)}")
    actor.permit("configure", "queue", spec.name)
    if isinstance(dead := spec.arguments.get("x-dead-letter-exchange"), str):
        actor.permit("read", "queue", spec.name)
        actor.permit("write", "exchange", dead)
    if spec.name not in actor.vhost.queues:
        actor.vhost.check_room_for([spec])
    queue = actor.vhost.declare_queue(spec, actor.owner)
    actor.note("declared queue %r", spec.name)
    _sync(actor, queue.survives_restart)
    return queue


def delete_queue(actor: Actor, name: str, if_unused: bool, if_empty: bool) -> int:
    """Return how many ready messages it held."""
    actor.permit("configure", "queue", name)
    if name in actor.vhost.queues:
        actor.complete(actor.vhost.queue(name, actor.owner).discard_overdue())
    if name not in actor.vhost.queues:
        _sync(actor, None)
        return 0
    queue = actor.vhost.queue(name, actor.owner)
    count = queue.count
    if if_empty and count:
        raise Refusal(Reply.PRECONDITION_FAILED, f"{queue} not empty")
    if if_unused and queue.consumers.all:
        raise Refusal(Reply.PRECONDITION_FAILED, f"{queue} in use")
    actor.vhost.remove_queue(queue)
    actor.note("deleted queue %r", name)
    _finish_unbinding(actor)
    if queue.dying:  # or they would reach what the client declares or purges next
        actor.complete(actor.vhost.dead_letters.finishing([queue]))
    _sync(actor, queue.survives_restart)
    return count


def purge_queue(actor: Actor, name: str) -> int:
    actor.permit("read", "queue", name)
    actor.complete(actor.vhost.queue(name, actor.owner).discard_overdue())
    queue = actor.vhost.queue(name, actor.owner)
    count = queue.count
    actor.complete(queue.purge())
    actor.note("purged queue %r", name)
    _sync(actor, queue.survives_restart)
    return count


def bind(actor: Actor, spec: BindingSpec) -> None:
    _permit_binding(actor, spec)
    binding = actor.vhost.bind(spec, actor.owner)
    actor.note("bound %r to %r", spec.destination, spec.source)
    _sync(actor, binding.survives_restart)


def unbind(actor: Actor, spec: BindingSpec) -> None:
    _permit_binding(actor, spec)
    _let_dead_letters_pass(actor, spec.source)
    binding = actor.vhost.unbind(spec, actor.owner)
    actor.note("unbound %r from %r", spec.destination, spec.source)
    _finish_unbinding(actor)
    _sync(actor, None if binding is None else binding.survives_restart)


def _permit_binding(actor: Actor, spec: BindingSpec) -> None:
    actor.permit("write", "exchange" if spec.to_exchange else "queue", spec.destination)
    actor.permit("read", "exchange", spec.source)
    if source := actor.vhost.exchanges.get(spec.source):
        actor.permits.check_key("read", source.spec, spec.routing_key)


def _let_dead_letters_pass(actor: Actor, exchange: str) -> None:
    """In RabbitMQ they move as they die, so taking down their route afterwards drops none."""
    dead_letters = actor.vhost.dead_letters
    if exchange and dead_letters.are_waiting():
        exchanges = actor.vhost.router.leading_to(exchange, actor.give_way)
        actor.complete(dead_letters.finishing(dead_letters.bound_for(exchanges, actor.give_way)))


def _finish_unbinding(actor: Actor) -> None:
    """So that auto-delete exchanges which lose their last binding are gone before the answer."""
    while actor.vhost.unbind_deleted():
        actor.give_way()


def _sync(actor: Actor, durable: bool | None) -> None:
    """None is for what was not there, which a commit that is not yet synced may have deleted."""
    if durable or (durable is None and actor.vhost.services.store.failure is None):
        actor.wait_for_sync()
