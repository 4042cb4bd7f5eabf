"""What the costliest work of one client does to another's round trips.

Each case is a generator. It prepares until its `yield`, does the work that is measured, and checks
the outcome.
"""

import base64
import http.client
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from pika.spec import Basic, Queue, Tx

from tests.benchmarks.driver import verify
from tests.benchmarks.programs import PATIENCE, served
from tests.benchmarks.results import Delay
from tests.benchmarks.rig import US
from tests.support import bystander
from tests.support.management import API, message
from tests.support.peer import ChannelClosed, Peer, method_frame
from tests.support.waiting import eventually

NESTED = r"^app\.([a-z0-9]+\.?)+$"
EXPONENTIAL = "^(a|aa)+$"
DEFINITIONS = {
    "vhosts": [{"name": "/"}],
    "users": [
        {"name": name, "password": name, "tags": "administrator"} for name in ("guest", "app")
    ],
    "permissions": [
        {"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"},
        {"user": "app", "vhost": "/", "configure": NESTED, "write": "", "read": EXPONENTIAL},
    ],
}


def dead_letter_cycle(broker, channel, sized):
    arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"}
    for number in range(12):
        channel.bind(channel.declare(f"retry.{number}", arguments, durable=True), "amq.fanout")
    channel.bind(channel.declare("audit", {"x-max-length": 10}), "amq.fanout")
    yield
    channel.publish("amq.fanout", "", "x")
    time.sleep(sized(3000) / 1000)
    verify("the audit queue", _connect(broker).channel().depth("audit"), 10)


def header_bindings(mode, broker, channel, sized):
    count = sized(10_000)
    channel.declare("orders")
    shared = {"area": "north"} if mode == "all" else {}
    tables = ({"x-match": mode, "customer": number} | shared for number in range(count))
    _send(channel, (_bind("orders", "amq.headers", "", table) for table in tables))
    headers = ({"area": "north", "customer": number} for number in range(count))
    burst = b"".join(channel.encode("amq.headers", "", "x", headers=each) for each in headers)
    yield
    channel.peer.write(burst)
    verify("the routed messages", channel.depth("orders"), count)


def topic_patterns(broker, channel, sized):
    choose = random.Random(1).choices
    patterns = (".".join(choose(["#", "*", "a"], k=40)) for _ in range(sized(10_000)))
    channel.declare("all")
    _send(channel, (_bind("all", "amq.topic", pattern) for pattern in patterns))
    yield
    for length in range(100, 110):
        channel.publish("amq.topic", ".".join("a" * length))
    verify("the routed messages", channel.depth("all"), 10)


def wide_fan_out(broker, channel, sized):
    queues = _declare(channel, sized(5000))
    _send(channel, (_bind(queue, "amq.fanout") for queue in queues))
    yield
    channel.peer.write(channel.encode("amq.fanout", "", bytes(100)) * 200)
    verify("the last queue", channel.depth(queues[-1]), 200)


def settling(requeue, broker, channel, sized):
    count = sized(100_000)
    channel.declare("dead", durable=True)
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.declare("jobs", to_dead, durable=True)
    channel.peer.write(channel.encode("", "jobs", bytes(100)) * count)
    consumer = channel.consume("jobs")
    channel.take(count)
    channel.cancel(consumer)
    yield
    channel.nack(0, requeue=requeue, multiple=True)
    eventually(lambda: channel.depth("jobs" if requeue else "dead") == count, PATIENCE)


def commit(broker, channel, sized):
    count = sized(100_000)
    channel.declare("jobs", durable=True)
    channel.call(Tx.Select())
    yield
    channel.peer.write(channel.encode("", "jobs", bytes(100)) * count)
    channel.call(Tx.Commit())
    verify("the committed messages", channel.depth("jobs"), count)


def unbinding(broker, channel, sized):
    channel.declare("all", durable=True)
    _send(channel, (_bind("all", "amq.topic", f"shop.{n}.#") for n in range(sized(100_000))))
    yield
    channel.delete("all")
    channel.declare("all", durable=True)
    channel.publish("amq.topic", "shop.1")
    verify("the messages for a new queue of that name", channel.depth("all"), 0)


def leaving(broker, channel, sized):
    owner = _connect(broker).channel()
    queues = _declare(owner, sized(20_000), exclusive=True)
    _send(owner, (Basic.Consume(queue=queue, nowait=True) for queue in queues))
    yield
    owner.peer.close()
    verify("the freed name", channel.declare(queues[-1]), queues[-1])


def lasting_alarm(broker, channel, sized):
    """The broker is over its limit with no message at all, so nothing ends the alarm."""
    _declare_and_bind(channel, sized(20_000))
    channel.publish("", "queue-0")
    verify("the answer to a publish", channel.peer.read_method().NAME, "Connection.Blocked")
    yield
    time.sleep(sized(25_000) / 1000)
    answer = API(broker.management_url).request("GET", "health/checks/alarms")
    verify("the status of the check for alarms", answer.status, 503)


def status_port(broker, channel, sized):
    yield
    queues = _declare_and_bind(channel, sized(20_000))

    def fetch(path):
        client = http.client.HTTPConnection(broker.status_address)
        client.request("GET", path)
        with client.getresponse() as response:
            verify(f"the last queue in {path}", queues[-1].encode() in response.read(), True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch, ["/stats.json", "/metrics", "/definitions.json"]))


def management_lists(broker, channel, sized):
    api = API(broker.management_url, vhost="large")
    names = [f"queue-{number}" for number in range(sized(20_000))]
    ends = {"source": "amq.topic", "destination_type": "queue"}
    definitions = {
        "queues": [{"name": name, "durable": True} for name in names],
        "bindings": [
            {**ends, "destination": name, "routing_key": f"{name}.{number}"}
            for name in names
            for number in range(5)
        ],
    }
    api.put("vhosts/{v}")
    yield
    api.post("definitions/{v}", definitions)
    api.put("policies/{v}/all", {"pattern": "^queue", "definition": {"max-length": 9}})
    last = f"queues/{{v}}?page=1&use_regex=true&name=^{names[-1]}$"
    paths = "queues?sort=messages", "bindings", "definitions", last
    with ThreadPoolExecutor(len(paths)) as pool:
        for path, answer in zip(paths, pool.map(partial(api.request, "GET"), paths), strict=True):
            verify(f"the last queue in {path}", names[-1].encode() in answer.data, True)
    api.delete("vhosts/{v}")


def management_bodies(broker, channel, sized):
    api = API(broker.management_url)
    payload = base64.b64encode(random.randbytes(sized(24_000_000))).decode()
    password = "x" * 1_000_000
    api.declare("jobs")
    yield
    publish = "exchanges/{v}/amq.default/publish"
    api.post(publish, message("jobs", payload, payload_encoding="base64"))
    verify("the large message", api.payloads("jobs") == [payload], True)
    api.put("users/ann", {"password": password, "tags": ""})
    for junk, count in product(("[]", '"x"'), (900_000, 8_000_000)):
        body = f'{{"queues": [{",".join([junk] * sized(count))}]}}'
        for path in (publish, "definitions"):
            verify("the status of junk", api.request("POST", path, body).status, 400)


def policy_on_backlog(broker, channel, sized):
    api, count = API(broker.management_url), sized(200_000)
    for queue in ("jobs", "dead"):
        channel.declare(queue, durable=True)
    for _ in range(10):
        channel.peer.write(channel.encode("", "jobs", bytes(1000)) * (count // 10))
    count = channel.depth("jobs")
    yield
    to_dead = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    for keys, left in (({"max-length": count // 2}, count // 2), ({"message-ttl": 1}, 0)):
        api.put("policies/{v}/p", {"pattern": "^jobs$", "definition": keys | to_dead})
        eventually(lambda left=left: channel.depth("dead") == count - left, PATIENCE)
        verify("the messages that are left", channel.depth("jobs"), left)


def delayed_messages(broker, channel, sized):
    channel.declare_exchange(
        "later", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True
    )
    channel.bind(channel.declare("due", durable=True), "later")
    soon = random.Random(1).choices(range(1, 20_000), k=500)
    delays = [delay for each in soon for delay in (each, 3_600_000)]
    burst = b"".join(
        channel.encode("later", "", bytes(500), headers={"x-delay": d}) for d in delays
    )
    bursts = sized(1000)
    yield
    for _ in range(bursts):
        channel.peer.write(burst)
    eventually(lambda: channel.depth("due") == bursts * len(soon), PATIENCE)


def permission_patterns(broker, channel, sized):
    peer = _connect(broker, response=b"\0app\0app")
    yield
    requests = Queue.Declare(queue=f"app.{'a' * 200}_retry"), Queue.Purge(queue="a" * 200 + "b")
    for request in requests * sized(10):
        try:
            peer.channel().call(request)
        except ChannelClosed as refusal:
            verify("the reply code", refusal.code, 403)
        else:
            raise AssertionError(f"{request} was allowed")


def _connect(broker, **login):
    peer = Peer(f"amqp://127.0.0.1:{broker.port}")
    peer.socket.settimeout(PATIENCE)
    return peer.open(**login)


def _declare(channel, count, **flags):
    names = [f"queue-{number}" for number in range(count)]
    _send(channel, (Queue.Declare(queue=n, durable=True, nowait=True, **flags) for n in names))
    return names


def _declare_and_bind(channel, count):
    queues = _declare(channel, count)
    _send(
        channel, (_bind(queue, "amq.topic", f"{queue}.{n}") for queue in queues for n in range(5))
    )
    return queues


def _bind(queue, exchange, key="", arguments=None):
    return Queue.Bind(0, queue, exchange, key, nowait=True, arguments=arguments)


def _send(channel, methods):
    channel.peer.write(b"".join(method_frame(channel.number, method) for method in methods))
    channel.sync()


def waits_beside(case, sized):
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(DEFINITIONS, file)
        file.flush()
        flags = "--status-port=0", "--management-port=0", *FLAGS.get(case, ())
        with served(*flags, "--definitions", file.name) as broker:
            with _connect(broker) as peer:
                steps = case(broker, peer.channel(), sized)
                next(steps)
                with bystander.watching(broker.port, broker.pid) as waits:
                    next(steps, None)
            return waits


def _row(label, case, rig):
    rounds = rig.alternate({US: partial(waits_beside, case, rig.sized)}, 3)[US]
    yield Delay.of(f"Bystander, in CPU time: {label}", US, rounds)


CASES = {
    "cycle": ("12 queues dead-letter into their own fanout", dead_letter_cycle),
    "headers-all": ("10,000 `all` header bindings", partial(header_bindings, "all")),
    "headers-any": ("10,000 `any` header bindings", partial(header_bindings, "any")),
    "topic": ("10,000 topic patterns of 40 words, most of them wild", topic_patterns),
    "fan-out": ("a burst to 5,000 queues", wide_fan_out),
    "nack": ("a nack that dead-letters 100,000", partial(settling, False)),
    "requeue": ("a requeue of 100,000", partial(settling, True)),
    "commit": ("a commit of 100,000", commit),
    "unbind": ("deleting a queue with 100,000 bindings", unbinding),
    "leave": ("closing with 20,000 exclusive queues and consumers", leaving),
    "http": ("declaring 20,000 queues and 100,000 bindings, and listing them", status_port),
    "alarm": ("25 s of a memory alarm among as many", lasting_alarm),
    "api-lists": ("importing, listing and deleting as many through the API", management_lists),
    "api-bodies": ("API requests of 32 MB", management_bodies),
    "policy": ("policies that dead-letter a paged backlog of 200,000", policy_on_backlog),
    "delayed": ("1,000,000 delayed messages, of which every other falls due", delayed_messages),
    "permissions": ("permission patterns that backtrack", permission_patterns),
}
FLAGS = {lasting_alarm: ["--memory-limit=10MB"]}
ROWS = {f"delay-stall-{name}": partial(_row, *case) for name, case in CASES.items()}
