"""What a flood does to others: to a quiet connection, and to the host of an embedded broker."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tests.benchmarks import driver, programs
from tests.benchmarks.driver import Load, open_channel, verify
from tests.benchmarks.results import Delay
from tests.benchmarks.rig import US

FLOODS = {
    "no flood": None,
    "100 B transient": Load(200_000),
    "1 KB persistent": Load(60_000, size=1000, persistent=True),
    "200 KB transient": Load(5000, size=200_000, window=100),
}
FLOOD_MILLISECONDS = 2000
PAUSE = 0.001  # between one quiet message's arrival and the next one's publish


def quiet_connection(rig):
    ports = {name: broker.port for name, broker in rig.brokers.items()}
    for port in ports.values():
        driver.flow(port, Load(rig.sized(50_000)))
    for label, load in FLOODS.items():
        contestants = {name: partial(_round_trips, rig, port, load) for name, port in ports.items()}
        for name, rounds in rig.alternate(contestants, 3).items():
            yield Delay.of(f"Quiet connection, {label}", name, rounds)


def _round_trips(rig, port, load):
    waits = []
    with open_channel(port) as channel, ThreadPoolExecutor(1) as pool:
        queue = channel.declare(exclusive=True)
        channel.consume(queue, no_ack=True)
        flood = pool.submit(_flood, rig, port, load)
        while not flood.done():
            text = str(len(waits))
            frames = channel.encode("", queue, text, delivery_mode=1)
            started = time.perf_counter()
            channel.peer.write(frames)
            message = channel.receive()
            waits.append(time.perf_counter() - started)
            verify("the quiet message", message.text, text)
            time.sleep(PAUSE)
        flood.result()
    return waits


def host_hub(rig):
    driver.compiled_pump()  # now, so that no tick is counted while it compiles
    for label, load in FLOODS.items():
        rounds = rig.alternate({US: partial(_lateness, rig, load)}, 3)[US]
        yield Delay.of(f"Host's hub, {label}", f"{US}, embedded", rounds)


def _lateness(rig, load):
    with programs.start("host.watch_hub", patched=True) as host:
        _flood(rig, host.next_report(), load)
        host.nudge()
        return host.next_report()


def _flood(rig, port, load):
    """Repeat the load for a set time, so that a faster broker gives no fewer samples."""
    deadline = time.monotonic() + rig.sized(FLOOD_MILLISECONDS) / 1000
    while (left := deadline - time.monotonic()) > 0:
        if load is None:
            time.sleep(left)
        else:
            driver.flow(port, replace(load, messages=rig.sized(load.messages)))


ROWS = {"delay-quiet": quiet_connection, "delay-hub": host_hub}
