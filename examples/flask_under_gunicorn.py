"""Run flask_app.py under gunicorn, place some orders, and wait for their receipts.

Needs the extra `amqpg[outbox]`, gunicorn and Flask-SQLAlchemy. The embedded broker lives in this
process, beside gunicorn: in a worker, it would stop with that worker.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scratch_broker import scratch_broker

QUEUES = [f"examples.receipts{suffix}" for suffix in ("", ".retry.5000", ".dead", ".released")]
SET_UP = "-m flask --app flask_app set-up"
SERVE = "-m gunicorn -k gevent -w 2 -c python:amqpg.gunicorn --no-control-socket flask_app:app"


def shop_at(port):
    def ask(method, path, form=None):
        web = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        web.request(method, path, form, {"Content-Type": "application/x-www-form-urlencoded"})
        with web.getresponse() as response:
            return json.load(response)

    placed = [ask("POST", "/orders", f"item={item}") for item in ("book", "lamp", "kite")]
    deadline = time.monotonic() + 60
    for each in placed:
        while not (order := ask("GET", f"/orders/{each['id']}"))["receipts"]:
            if time.monotonic() > deadline:
                sys.exit(f"The {order['item']} got no receipt")
            time.sleep(0.05)
        print(f"The {order['item']} has {order['receipts']} receipt")


def main(url, directory):
    environment = os.environ | {"AMQP_URL": url, "DATABASE_URL": f"sqlite:///{directory}/orders.db"}
    options = {"cwd": Path(__file__).parent, "env": environment}
    subprocess.run([sys.executable, *SET_UP.split()], check=True, **options)

    with socket.create_server(("127.0.0.1", 0)) as listener:  # On any free port.
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, *SERVE.split(), "--bind", f"fd://{descriptor}"]
        gunicorn = subprocess.Popen(command, pass_fds=[descriptor], **options)
    try:
        shop_at(port)
    finally:
        gunicorn.terminate()  # Each worker finishes its requests and handlers first.
        print(f"gunicorn stopped with exit code {gunicorn.wait()}")


if __name__ == "__main__":
    with (
        scratch_broker(queues=QUEUES, exchanges=["examples.orders"]) as url,
        tempfile.TemporaryDirectory() as directory,
    ):
        main(url, directory)
