"""A broker that freezes all its objects in every turn of the hub, and tells what that has leaked.

It is a process of its own, which holds nobody else's garbage. Each line of input asks for a report.
"""

import collections
import gc
import json
import logging
import sys

from amqpg.broker import Broker, BrokerTLS
from amqpg.broker.http import server
from amqpg.broker.http.api import rates
from amqpg.net.hub import io_hub

#: Once a test's things have ended, as many of these are alive as before.
COUNTED = {
    *("Connection", "Client", "Transport", "Channel", "Deliveries", "WireConsumer", "Transaction"),
    *("VirtualHost", "Exchange", "Binding", "Queue", "Subqueue", "PagedSubqueue", "Schedule"),
    *("PagedSchedule", "Entry", "_Visit", "Operator"),
}


def _is_ours(thing):
    return str(type(thing).__module__).startswith("amqpg.")


def _name(thing):
    """Of a function or a frame too, since its type would not lead to the culprit."""
    code = getattr(thing, "f_code", None) or getattr(thing, "__code__", None)
    return type(thing).__name__ + (f" {code.co_name}" if hasattr(code, "co_name") else "")


def _freeze():
    gc.collect()
    gc.freeze()


def _report():
    _freeze()
    # A library may make a cycle that lasts for one call. One of ours might last longer next time.
    brief = [thing for thing in gc.garbage if _is_ours(thing)]
    known = len(gc.garbage)
    gc.unfreeze()
    gc.collect()
    leaked = collections.Counter(map(_name, brief + gc.garbage[known:]))
    del brief
    _drop_garbage()
    alive = (type(thing).__name__ for thing in gc.get_objects() if _is_ours(thing))
    counts = collections.Counter(name for name in alive if name in COUNTED)
    gc.freeze()
    return {"leaked": leaked, "alive": counts}


def _drop_garbage():
    gc.set_debug(0)
    gc.garbage.clear()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)


def _watch(loop):
    gc.disable()
    gc.unfreeze()
    _drop_garbage()
    loop.prepare(ref=False).start(_freeze)


def main(options):
    logging.basicConfig(level=logging.INFO)
    if options.pop("https"):  # which a port on loopback does not speak
        server.is_loopback = lambda address: False
    server._VISIT_SECONDS = options.get("handshake_timeout", server._VISIT_SECONDS)
    rates.INTERVAL = 0.05  # a sample holds what it has counted for two of these
    tls = BrokerTLS(options.pop("certificate"), port=0)
    with Broker(**options, tls=tls, port=0, status_port=0, management_port=0) as broker:
        io = io_hub()
        io.run(_watch, io.hub.loop)
        urls = ("url", "tls_url", "status_url", "management_url")
        print(json.dumps({name: getattr(broker, name) for name in urls}), flush=True)
        for line in sys.stdin:
            if action := line.strip():
                getattr(broker, action)()
            print(json.dumps(io.run(_report)), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
