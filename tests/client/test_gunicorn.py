"""One module-level connection under the real gunicorn, with the ready-made hooks."""

import contextlib
import http.client
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import gevent
import pytest

from amqpg.broker import Broker
from amqpg.gunicorn import in_each_worker
from tests.support.processes import ProcessGroup, is_listening, reserved_port
from tests.support.waiting import eventually

preloading = pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["", "preload"])


class Gunicorn:
    def __init__(self, directory, port):
        self.directory, self.port = directory, port

    @property
    def pid(self):
        return int((self.directory / "pid").read_text())

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def journal(self):
        lines = (self.directory / "journal").read_text().splitlines()
        return [(int(pid), event) for pid, _, event in (line.partition(" ") for line in lines)]

    @property
    def handled(self):
        return {event[8:] for _, event in self.journal if event.startswith("handled ")}

    def who(self, event):
        """The processes that noted `event`, in order."""
        return [pid for pid, noted in self.journal if noted == event]

    def get(self, text, method="GET"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 100)) as web:
            web.request(method, f"/{text}", headers={"Connection": "close"})
            return web.getresponse().status

    def tell(self, cue):
        (self.directory / cue).touch()

    def wait_for_exit(self, timeout=30):
        eventually(lambda: not (self.directory / "pid").exists(), timeout)


@pytest.fixture
def queue(name):
    """Only a name: the application declares it."""
    return name("gunicorn")


@pytest.fixture
def gunicorn(tmp_path, queue):
    @contextlib.contextmanager
    def gunicorn(url, *flags, app="gunicorn_app:application", **env):
        (tmp_path / "journal").touch()
        env = os.environ | {"AMQP_URL": url, "QUEUE": queue, "HOME": str(tmp_path), **env}
        with reserved_port() as port:
            command = [
                *(sys.executable, "-m", "gunicorn", "-k", "gevent", "-c", "python:amqpg.gunicorn"),
                *("--bind", f"127.0.0.1:{port}", "--pid", tmp_path / "pid"),
                *("--pythonpath", Path(__file__).parent, "--graceful-timeout", 100, *flags),
                app,
            ]
            web = Gunicorn(tmp_path, port)
            with ProcessGroup(command, log=tmp_path / "log", env=env):
                try:
                    eventually(lambda: is_listening(port), 60)
                    yield web
                finally:
                    print(web.log)  # pytest shows this if the test failed

    return gunicorn


@pytest.fixture
def restartable(kind, tmp_path, request):
    """The URL of a durable broker, a function that takes it down and one that brings it back."""
    if kind == "rabbitmq":
        node = request.getfixturevalue("rabbitmq")
        yield node.url, node.kill, node.start
        return
    with reserved_port() as port, contextlib.ExitStack() as running:

        def start():
            return running.enter_context(Broker(tmp_path / "broker", port=port))

        yield start().url, running.close, start


@preloading
@pytest.mark.parametrize("kind", ["disk", pytest.param("rabbitmq", marks=pytest.mark.interop)])
def test_no_requests_message_is_lost_across_a_worker_and_a_broker_restart(
    gunicorn, restartable, preload
):
    url, stop_broker, start_broker = restartable
    numbers, answers, enough = itertools.count(), {}, []

    def browse(web):
        while not enough:
            number = str(next(numbers))
            answers[number] = web.get(number)
            gevent.sleep(0.01)

    def let_traffic_flow():
        target = len(answers) + 50
        eventually(lambda: len(answers) >= target or any(b.dead for b in browsers), 60)

    with gunicorn(url, "--workers", 2, *preload, DECLARE_AT_IMPORT="1") as web:
        eventually(lambda: len(web.who("consuming")) == 2, 60)
        browsers = [gevent.spawn(browse, web) for _ in range(8)]
        try:
            let_traffic_flow()
            os.kill(web.who("consuming")[0], signal.SIGTERM)
            eventually(lambda: len(web.who("consuming")) == 3, 60)
            let_traffic_flow()
            stop_broker()
            during_the_outage = gevent.spawn(web.get, "outage")
            browsers.append(gevent.spawn(browse, web))
            assert web.get("health") == 200
            start_broker()
            let_traffic_flow()
            enough.append(True)
            gevent.joinall(browsers, raise_error=True)
            answers["outage"] = during_the_outage.get()
        finally:
            gevent.killall(browsers)

        assert set(answers.values()) == {200}
        eventually(lambda: web.handled == set(answers), 60)
        assert web.pid not in {pid for pid, _ in web.journal}
        assert "Traceback" not in web.log


@preloading
def test_sigterm_drains_handlers_and_requests_side_by_side(gunicorn, url, channel, queue, preload):
    with gunicorn(url, *preload) as web:
        (worker,) = eventually(lambda: web.who("consuming"), 60)
        request = gevent.spawn(web.get, "slow-request")
        channel.publish("", queue, "slow-job")
        eventually(lambda: web.who("waiting for job-may-end"))
        eventually(lambda: web.who("waiting for request-may-end"))

        os.kill(web.pid, signal.SIGTERM)
        eventually(lambda: channel.declare_queue(queue).consumer_count == 0)
        eventually(lambda: web.who("service stopped"))
        web.tell("request-may-end")
        assert request.get() == 200
        eventually(lambda: "Worker exiting" in web.log)  # gunicorn's own wait is over
        web.tell("job-may-end")
        web.wait_for_exit()

        assert web.handled == {"slow-job"}
        assert web.who("service started") == web.who("service stopped") == [worker]
        assert web.who("given over a minute to stop: True") == [worker]
        assert "amqpg:" not in web.log
        assert "Traceback" not in web.log
    assert [delivery.text for delivery in iter(lambda: channel.get(queue), None)] == [
        "slow-request"
    ]


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize("worker_class", ["sync", "gthread"])
def test_the_hooks_drain_unpatched_workers_too(gunicorn, url, channel, queue, worker_class):
    with gunicorn(url, "-k", worker_class) as web:
        eventually(lambda: web.who("consuming"), 60)
        assert web.get("slow-job") == 200
        eventually(lambda: web.who("waiting for job-may-end"))
        os.kill(web.pid, signal.SIGTERM)
        eventually(lambda: "Worker exiting" in web.log)
        web.tell("job-may-end")
        web.wait_for_exit()
        assert web.handled == {"slow-job"}
    assert channel.get(queue) is None


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize(
    ("stop", "graceful_timeout"), [(signal.SIGTERM, 2), (signal.SIGQUIT, 100)], ids=["term", "quit"]
)
def test_a_handler_that_outlasts_the_shutdown_is_redelivered(gunicorn, url, stop, graceful_timeout):
    with gunicorn(url, "--graceful-timeout", graceful_timeout) as web:
        eventually(lambda: web.who("consuming"), 60)
        assert web.get("slow-job") == 200
        eventually(lambda: web.who("waiting for job-may-end"))
        os.kill(web.who("consuming")[0], stop)
        eventually(lambda: "jobs was still busy at exit" in web.log)
        eventually(lambda: len(web.who("waiting for job-may-end")) == 2, 60)
        web.tell("job-may-end")
        eventually(lambda: web.who("handled slow-job") == web.who("consuming")[1:] != [])


@pytest.mark.parametrize("kind", ["memory"])
def test_a_worker_serves_http_while_its_consumer_cannot_start(gunicorn, proxy, channel, queue):
    channel.declare_queue(queue, arguments={"x-max-priority": 3})  # the application's gets 406
    proxy.refuse()
    with gunicorn(proxy.url) as web:
        assert web.get("health") == 200
        eventually(lambda: proxy.refused)
        proxy.restore()
        eventually(lambda: "jobs failed to start; trying again" in web.log)
        assert "x-max-priority" in web.log
        channel.delete_queue(queue)
        eventually(lambda: web.who("consuming"))
        assert web.who("consuming") == web.who("service started")


@pytest.mark.parametrize("kind", ["memory"])
def test_a_config_file_of_ones_own_drains_a_worker_that_max_requests_retires(
    gunicorn, url, channel, queue, tmp_path
):
    config = tmp_path / "own.conf.py"
    config.write_text("from amqpg.gunicorn import post_worker_init, worker_exit, worker_int\n")
    flags = ("-c", config, "--max-requests", 1)
    with gunicorn(url, *flags, SERVICE_FACTORY="1", FORGETFUL="1") as web:
        (first,) = eventually(lambda: web.who("consuming"), 60)
        channel.publish("", queue, "slow-job")
        eventually(lambda: web.who("waiting for job-may-end"))
        assert web.get("health") == 200
        eventually(lambda: "Worker exiting" in web.log)
        web.tell("job-may-end")
        eventually(lambda: len(web.who("consuming")) == 2, 60)
        assert web.who("handled slow-job") == web.who("service stopped") == [first]
        assert "forgetful returned NoneType" in web.log
        assert web.who("forgetful started").count(first) == 1


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize(
    ("hooks", "flags", "effect"),
    [("worker_int", [], "start"), ("post_worker_init", ["--preload"], "drain")],
    ids=["start", "drain"],
)
def test_a_missing_hook_is_reported(gunicorn, url, tmp_path, hooks, flags, effect):
    config = tmp_path / "own.conf.py"
    config.write_text(f"from amqpg.gunicorn import {hooks}\n")
    with gunicorn(url, "-c", config, *flags) as web:
        assert web.get("health") == 200
        assert web.log.count(f"nothing will {effect} the jobs") == 1


@pytest.mark.parametrize("kind", ["memory"])
def test_the_manuals_application_works(gunicorn, url, server, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "gunicorn.md").read_text()
    (tmp_path / "app.py").write_text(re.search(r"(?s)# app\.py\n(.*?)```", manual)[1])
    with gunicorn(url, app="app:app") as web:
        eventually(lambda: "emails" in str(server.stats()), 60)
        assert web.get("orders/7", "POST") == 202
        eventually(lambda: "email for {'order': 7}" in web.log)


@pytest.mark.parametrize("kind", ["memory"])
def test_the_hooks_run_and_drain_the_outbox(gunicorn, url, channel, queue):
    with gunicorn(url, "--preload", app="gunicorn_outbox_app:application") as web:
        assert web.get("slow-job") == 200
        eventually(lambda: web.who("waiting for job-may-end"), 60)
        os.kill(web.pid, signal.SIGTERM)
        eventually(lambda: "Worker exiting" in web.log)
        web.tell("job-may-end")
        web.wait_for_exit()
        assert web.handled == {"slow-job"}
        assert "Traceback" not in web.log
    assert channel.get(f"{queue}.events") is None


def test_a_running_consumer_is_no_job_for_each_worker(channel):
    consumer = channel.consume(channel.declare_queue(), print)
    with pytest.raises(TypeError, match=r"lambda: channel\.consume"):
        in_each_worker(consumer)
