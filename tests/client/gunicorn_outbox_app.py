"""An application whose gunicorn workers each run the outbox's relay and a subscriber."""

import sqlalchemy as sa
from gunicorn_app import QUEUE, connection, note, wait_for
from sqlalchemy.orm import Session

from amqpg.gunicorn import in_each_worker
from amqpg_outbox import AmqpSink, Inbox, Outbox, Relay, Subscriber

engine, metadata = sa.create_engine("sqlite:///shop.db"), sa.MetaData()
outbox, inbox = Outbox(metadata), Inbox(metadata)
metadata.create_all(engine)
engine.dispose()  # With --preload, workers must not inherit the master's connection.


def application(environ, start_response):
    with Session(engine) as session, session.begin():
        outbox.add(session, "job", environ["PATH_INFO"].lstrip("/"))
    start_response("200 OK", [("Content-Length", "0")])
    return []


def handle(session, event):
    wait_for("job-may-end")
    note(f"handled {event.payload}")


subscriber = Subscriber(
    inbox, engine, connection, handle, queue=f"{QUEUE}.events", exchange="events", bindings=["#"]
)
subscriber.declare()
in_each_worker(subscriber)
in_each_worker(Relay(outbox, engine, AmqpSink(connection, "events")))
