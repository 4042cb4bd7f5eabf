"""Measures amqpg beside its peers, which it starts itself. docs/performance.md has the method."""

import argparse
import json
import os
import resource
import signal
import sys
import time
import traceback

from tests.benchmarks import (
    backlog,
    brokers,
    clients,
    commits,
    delays,
    growth,
    machine,
    relays,
    results,
    stalls,
    subscribers,
)
from tests.benchmarks.rig import Rig

ROWS = brokers.ROWS | clients.ROWS | relays.ROWS | subscribers.ROWS | commits.ROWS
ROWS |= growth.ROWS | delays.ROWS | stalls.ROWS
ALONE = brokers.ALONE | subscribers.ALONE


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=f"Rows: {', '.join(ROWS)}. `backlog` and `soak` run alone, when named first.",
    )
    parser.add_argument("rows", nargs="*", help="names of rows, or their beginnings; default: all")
    parser.add_argument("--quick", action="store_true", help="a tenth of the work, in one round")
    parser.add_argument("--rounds", type=int, help="turns for each contestant; default: up to 5")
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's figure")
    parser.add_argument(
        "--alone", action="store_true", help=f"amqpg's CPU time, with no peer: {', '.join(ALONE)}"
    )
    options = parser.parse_args()
    known = ALONE if options.alone else ROWS
    for start in options.rows:
        if not any(name.startswith(start) for name in known):
            parser.error(f"no row begins with {start!r}; choose from {', '.join(known)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    starts = tuple(options.rows) or ""
    options.rows = {name: row for name, row in known.items() if name.startswith(starts)}
    return options


def run(rows, rig):
    """Return the results, and the rows that failed. One failure does not waste the other rows."""
    found, failed = [], []
    for name, row in rows.items():
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        started = time.monotonic()
        try:
            found += list(row(rig))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
    return found, failed


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers' files go
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    if sys.argv[1:2] == ["backlog"]:
        backlog.main(sys.argv[2:])
        return
    if sys.argv[1:2] == ["soak"]:  # it needs a patched process
        os.execv(sys.executable, [sys.executable, "-m", "tests.broker.soak", *sys.argv[2:]])

    options = parse_options()
    setting = machine.describe()
    setting["Size"] = "quick, too small to quote" if options.quick else "full"
    with Rig(quick=options.quick, rounds=options.rounds) as rig:
        found, failed = run(options.rows, rig)
        setting |= rig.versions

    if options.json:
        data = [results.as_data(result) for result in found]
        print(json.dumps({"setting": setting, "results": data, "failed": failed}, indent=2))
    else:
        print(results.table(("Setting", "Value"), setting.items()), end="\n\n")
        print(results.as_markdown(found))
    if failed:
        sys.exit(f"these rows failed, and have no figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
