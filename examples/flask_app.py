"""A Flask application with the outbox, for gunicorn. flask_under_gunicorn.py runs it like this:

    export AMQP_URL=amqp://localhost/ DATABASE_URL=sqlite:////tmp/orders.db
    flask --app flask_app set-up
    gunicorn -k gevent -w 2 -c python:amqpg.gunicorn flask_app:app

Requests only write to the database, so orders are taken even while the broker is down.
"""

import os

from flask import Flask, abort, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import String
from sqlalchemy.orm import Mapped, mapped_column

import amqpg
from amqpg.gunicorn import in_each_worker
from amqpg_outbox import AmqpSink, Inbox, Outbox, Relay, Subscriber

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
db = SQLAlchemy(app)
outbox, inbox = Outbox(db.metadata), Inbox(db.metadata)
connection = amqpg.Connection(os.environ["AMQP_URL"])  # No I/O yet, so it is safe before a fork.


class Order(db.Model):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(String(100))
    receipts: Mapped[int] = mapped_column(default=0)


@app.post("/orders")
def place_order():
    item = request.form["item"]
    if not 0 < len(item) <= 100:
        abort(400, "item must have 1 to 100 characters")
    order = Order(item=item)
    db.session.add(order)
    db.session.flush()
    outbox.add(db.session, "order.placed", {"id": order.id}, key=f"order-{order.id}")
    db.session.commit()  # The order and its event, or neither.
    return {"id": order.id}, 201


@app.get("/orders/<int:order_id>")
def show_order(order_id):
    order = db.get_or_404(Order, order_id)
    return {"item": order.item, "receipts": order.receipts}


def issue_receipt(session, event):
    """This commits once for each event, however often the event is delivered."""
    session.get_one(Order, event.payload["id"]).receipts += 1


relay = Relay(
    outbox, lambda: db.engine, AmqpSink(connection, "examples.orders"), context=app.app_context
)
subscriber = Subscriber(
    inbox,
    lambda: db.engine,
    connection,
    issue_receipt,
    queue="examples.receipts",
    exchange="examples.orders",
    bindings=["order.placed"],
    retry_delays=[5],
    context=app.app_context,
    session_factory=db.session,
)
in_each_worker(relay)
in_each_worker(subscriber)


@app.cli.command()
def set_up():
    """Make the tables, and the queue, so that the very first event has somewhere to go."""
    db.create_all()
    subscriber.declare()
