"""python -m tests.broker.soak [SECONDS [SEED]]"""

from gevent import monkey

monkey.patch_all()

import sys
import tempfile
from pathlib import Path

from tests.benchmarks.results import table
from tests.broker.soak.run import soak

seconds = int(sys.argv[1]) if len(sys.argv) > 1 else 600
seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
with tempfile.TemporaryDirectory(prefix="amqpg-soak-") as directory:
    outcome = soak(Path(directory), seconds, seed)
print(table(("Soak", f"{seconds} s, seed {seed}"), outcome.figures()))
sys.exit("\n".join(outcome.shortfalls()) or None)
