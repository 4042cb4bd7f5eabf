"""What a backlog costs: memory while it waits, a restart after SIGKILL, and the disk afterwards."""

import argparse
import contextlib
import json
import re
import tempfile
import time
from pathlib import Path

from tests.benchmarks import driver, machine, results
from tests.benchmarks.driver import Load
from tests.benchmarks.programs import Program
from tests.benchmarks.rig import US, rabbitmqs

SETTLING = 3.0  # seconds for a broker to page out, or to remove its files
COLUMNS = {
    "fill_per_second": "Fill, messages/s",
    "resident_mb": "Resident, MB",
    "peak_mb": "Peak, MB",
    "disk_mb": "On disk, MB",
    "restart_seconds": "Restart, s",
    "drain_per_second": "Drain, messages/s",
    "peak_after_restart_mb": "Peak after restart, MB",
    "drained_disk_mb": "On disk after, MB",
}


class Ours(contextlib.ExitStack):
    """`amqpg serve`, with what this benchmark uses of `RabbitMQ`."""

    def __enter__(self):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="amqpg-data-")))
        self._running = self.enter_context(contextlib.ExitStack())
        self.start()
        return self

    def start(self):
        serve = ("-m", "amqpg", "serve", "--port=0", "--json", "--data-dir", self.directory)
        program = self._running.enter_context(Program(*serve))
        self.pid, self.port = program.pid, program.next_report()["port"]

    def kill(self):
        self._running.close()


def measure(broker, load):
    figures = {"fill_per_second": driver.fill(broker.port, load).per_second}
    time.sleep(SETTLING)
    figures["resident_mb"] = _memory(broker, "VmRSS")
    figures["peak_mb"] = _memory(broker, "VmHWM")
    figures["disk_mb"] = _disk(broker)

    broker.kill()
    started = time.perf_counter()
    broker.start()
    with driver.open_channel(broker.port) as channel:
        driver.verify("messages after the restart", channel.depth(driver.QUEUE), load.messages)
    figures["restart_seconds"] = time.perf_counter() - started

    figures["drain_per_second"] = driver.drain(broker.port, load).per_second
    time.sleep(SETTLING)
    figures["peak_after_restart_mb"] = _memory(broker, "VmHWM")
    figures["drained_disk_mb"] = _disk(broker)
    return figures


def _memory(broker, field):
    status = Path(f"/proc/{broker.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def _disk(broker):
    return sum(file.stat().st_size for file in broker.directory.rglob("*") if file.is_file()) / 1e6


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks backlog", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a hundredth of the messages")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    million = 10_000 if options.quick else 1_000_000
    large, small = Load(million, 1000, persistent=True), Load(10 * million, 100, persistent=True)

    setting = machine.describe()
    rows = []
    for name, broker, load in [
        (US, Ours(), large),
        *((name, node(), large) for name, node in rabbitmqs().items()),
        (US, Ours(), small),
    ]:
        with broker:
            if name != US:
                setting[name] = machine.rabbitmq_version(broker.url)
            backlog = f"{load.messages:,} of {load.size:,} B"
            rows.append({"broker": name, "backlog": backlog, **measure(broker, load)})

    if options.json:
        print(json.dumps({"setting": setting, "results": rows}, indent=2))
        return
    print(results.table(("Setting", "Value"), setting.items()), end="\n\n")
    heads = [f"{row['broker']}, {row['backlog']}" for row in rows]
    lines = [
        [title, *(f"{float(f'{row[key]:.3g}'):,.12g}" for row in rows)]
        for key, title in COLUMNS.items()
    ]
    print(results.table(["Figure", *heads], lines))


if __name__ == "__main__":
    main()
