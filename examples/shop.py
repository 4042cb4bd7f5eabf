"""A shop whose orders are each shipped once, through a retry, a duplicate and a dead letter.

It needs no set-up: the database is a temporary SQLite file, and the broker is embedded unless
AMQP_URL names another.
"""

from gevent import monkey

monkey.patch_all()

import contextlib
import logging
import os
import tempfile
import time

from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import amqpg
from amqpg.broker import Broker
from amqpg_outbox import AmqpSink, DeadQueue, Event, Inbox, Outbox, Relay, Subscriber

EXCHANGE, QUEUE = "shop.events", "shop.shipping"


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


class Shipment(Base):
    __tablename__ = "shipments"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


outbox, inbox = Outbox(Base.metadata), Inbox(Base.metadata)


def place_order(session: Session, item: str) -> str:
    """The order and its event commit together, or not at all."""
    order = Order(item=item)
    session.add(order)
    session.flush()
    return outbox.add(session, "order.created", {"item": item}, key=f"order-{order.id}")


def ship(session: Session, event: Event) -> None:
    """What this writes commits together with the event's dedup row."""
    item = event.payload["item"]
    session.add(Shipment(item=item))
    if item == "piano" or (item == "lamp" and event.attempt == 1):
        print(f"  attempt {event.attempt} at the {item} fails, and is rolled back")
        raise RuntimeError(f"no van for the {item}")
    print(f"  attempt {event.attempt} at the {item} ships it")


def main(database_url: str, amqp_url: str) -> None:
    engine = create_engine(database_url)
    Base.metadata.create_all(engine)

    def order(item: str) -> str:
        with Session(engine) as session, session.begin():
            return place_order(session, item)

    def shipped() -> list[str]:
        with Session(engine) as session:
            return list(session.scalars(select(Shipment.item).order_by(Shipment.id)))

    with amqpg.Connection(amqp_url) as connection:
        relay = Relay(outbox, engine, AmqpSink(connection, EXCHANGE))
        subscriber = Subscriber(
            inbox,
            engine,
            connection,
            ship,
            queue=QUEUE,
            exchange=EXCHANGE,
            bindings=["order.#"],
            retry_delays=[0.1, 0.2],
        )
        dead = DeadQueue(connection, QUEUE)

        with subscriber, relay:
            print("An order goes through the outbox, the relay and the broker to its handler:")
            book = order("book")
            wait_until(lambda: "book" in shipped())

            print("An order that is rolled back publishes nothing.")
            with Session(engine) as session:
                place_order(session, "kite")
                session.rollback()

            print("The book's event is sent again, and the handler never sees the duplicate.")
            channel = connection.channel()
            channel.publish(EXCHANGE, "order.created", json={"item": "book"}, message_id=book)

            print("A handler that fails is tried again:")
            order("lamp")
            wait_until(lambda: "lamp" in shipped())

            print("One that keeps failing parks its event, for an operator to replay:")
            parked_before = dead.count()
            piano = order("piano")
            wait_until(lambda: dead.count() > parked_before)

        print(f"  {QUEUE}.dead has it, with {dead.peek(parked_before + 1)[-1].error}")
        dead.discard([piano])
        print(f"Shipped: {', '.join(shipped())}")
    engine.dispose()


def wait_until(condition) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("nothing has happened for 30 seconds")
        time.sleep(0.02)


if __name__ == "__main__":
    # The failures are staged, and `ship` reports them.
    logging.getLogger("amqpg_outbox.subscriber").setLevel(logging.CRITICAL)
    with contextlib.ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory())
        url = os.environ.get("AMQP_URL") or cleanup.enter_context(Broker.in_memory(port=0)).url
        main(f"sqlite:///{directory}/shop.db", url)
