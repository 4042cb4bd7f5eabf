from dataclasses import dataclass
from decimal import Decimal

from django.db import connection, transaction

from amqpg_outbox import Event
from amqpg_outbox.django import subscribe
from tests.outbox.django_shop.models import Invoice

#: What the handler does after its write, by the event's payload.
steps = {}


@dataclass
class Price:
    total: Decimal


@subscribe("order.created", queue="shop.billing")
def bill(event):
    Invoice.objects.create(text=event.payload)
    steps.get(event.payload, id)(event)


@subscribe("order.changed", queue="shop.billing")
def note_change(event):
    Invoice.objects.create(text=event.payload)
    transaction.on_commit(lambda: Invoice.objects.create(text="hook"))


@subscribe("order.priced", queue="shop.billing", batch=10)
def add_up(events: list[Event[Price]]):
    Invoice.objects.create(text=repr(sum(event.payload.total for event in events)))


@subscribe("order.mailed", queue="shop.billing", transaction=False)
def mail(event):
    Invoice.objects.create(text=f"atomic: {connection.in_atomic_block}")
