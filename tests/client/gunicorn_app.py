"""The application that test_gunicorn.py serves. Each process notes what it does in `journal`."""

import os
import time

import amqpg
from amqpg.gunicorn import in_each_worker

QUEUE = os.environ["QUEUE"]

connection = amqpg.Connection(os.environ["AMQP_URL"], republish_unconfirmed=True, timeout=90)
channel = connection.channel()

if os.environ.get("DECLARE_AT_IMPORT"):  # With --preload, this connects in the master.
    channel.declare_queue(QUEUE)


def note(event):
    with open("journal", "a") as journal:
        journal.write(f"{os.getpid()} {event}\n")


def wait_for(cue):
    note(f"waiting for {cue}")
    while not os.path.exists(cue):
        time.sleep(0.01)


def application(environ, start_response):
    text = environ["PATH_INFO"].lstrip("/")
    if text == "slow-request":
        wait_for("request-may-end")
    if text != "health":
        channel.publish("", QUEUE, text)
    start_response("200 OK", [("Content-Length", "0")])
    return []


def handle(delivery):
    if delivery.text == "slow-job":
        wait_for("job-may-end")
    note(f"handled {delivery.text}")


@in_each_worker
def jobs():
    channel.declare_queue(QUEUE)
    consumer = channel.consume(QUEUE, handle)
    note("consuming")
    return consumer


class Service:
    def start(self):
        note("service started")

    def stop(self):
        note("service stopped")


class PatientService:
    def start(self):
        pass

    def stop(self, timeout=0):
        note(f"given over a minute to stop: {timeout > 60}")


in_each_worker(PatientService())
in_each_worker(Service if os.environ.get("SERVICE_FACTORY") else Service())

if os.environ.get("FORGETFUL"):

    @in_each_worker
    def forgetful():
        note("forgetful started")
