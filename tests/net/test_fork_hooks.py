import subprocess
import sys

import pytest

from amqpg.broker import Broker

PROGRAM = """
from gevent import monkey; monkey.patch_all()
import os, sys, gevent
os.register_at_fork(after_in_child=lambda: gevent.sleep(0.05))

import amqpg
from amqpg.broker import Broker

with Broker.in_memory(port=0) as own, amqpg.Connection(sys.argv[1] or own.url) as connection:
    channel = connection.channel()
    channel.declare_queue("jobs")
    channel.publish("", "jobs", "confirmed")
    confirmation = channel.publish_nowait("", "jobs", "under way")
    if not (child := os.fork()):
        os._exit(0)
    monkey.get_original("os", "waitpid")(child, 0)  # so the child has the sockets to itself
    confirmation.wait()
    print(channel.purge_queue("jobs"), connection.last_error)
"""


@pytest.mark.parametrize("embedded", [False, True])
def test_an_earlier_fork_hook_that_yields_runs_nothing_of_the_parents_in_the_child(embedded):
    with Broker.in_memory(port=0) as broker:
        command = [sys.executable, "-c", PROGRAM, "" if embedded else broker.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2 None\n", "")
