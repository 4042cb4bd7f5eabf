import os
import subprocess
import sys
from pathlib import Path

SHOP = Path(__file__).parents[2] / "examples" / "shop.py"


def test_the_shop_runs_with_no_set_up_and_ships_each_order_once(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "AMQP_URL"}
    done = subprocess.run(
        [sys.executable, SHOP], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.strip() for line in done.stdout.splitlines() if line.startswith(" ")] == [
        "attempt 1 at the book ships it",
        "attempt 1 at the lamp fails, and is rolled back",
        "attempt 2 at the lamp ships it",
        *(f"attempt {number} at the piano fails, and is rolled back" for number in (1, 2, 3)),
        "shop.shipping.dead has it, with RuntimeError: no van for the piano",
    ]
    assert done.stdout.endswith("Shipped: book, lamp\n")
    assert list(tmp_path.iterdir()) == []
