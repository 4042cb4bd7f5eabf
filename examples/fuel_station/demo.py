"""A scripted morning at the station: the server and three tills, all in this process."""

from gevent import monkey

monkey.patch_all()

import tempfile
import time
from pathlib import Path

from console import obey
from server import Server
from till import Till


def enter(line, at):
    name, *words = line.split()
    where = getattr(at, "name", "server")
    print(f"{where}> {line}")
    print(f"{where}< {obey(getattr(at, name), *words)}")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("nothing has happened for a minute")
        time.sleep(0.01)


def morning(server, one, two, office):
    print("\n# A held fill is one till's to sell.")
    enter("hold 1", at=one)
    enter("sell 1", at=two)
    enter("sell 1", at=one)

    print("\n# A sale is reversed.")
    enter("reverse 1", at=one)

    print("\n# A till leaves while it holds a fill, and a supervisor releases that.")
    enter("hold 1", at=two)
    wait_until(lambda: two.board.version == 5)
    enter("unplug", at=two)
    wait_until(lambda: two.name not in server.tills())
    enter("tills", at=server)
    enter("release 1", at=one)
    enter("release 1", at=office)

    print("\n# The offline till sells the fill, and so does the other. That is flagged.")
    enter("sell 1", at=two)
    enter("sell 1", at=one)
    enter("plug", at=two)
    wait_until(lambda: office.board.version == two.board.version == 8)
    enter("fills", at=office)
    enter("reverse 1 till-2", at=office)


def main(directory):
    with Server(directory, port=0) as server:
        print("\n# Tills that join late start from a snapshot.")
        enter("fill 4 6250", at=server)
        with (
            Till(directory, server.enrol("till-1")) as one,
            Till(directory, server.enrol("till-2")) as two,
            Till(directory, server.enrol("office", "supervisor")) as office,
        ):
            wait_until(lambda: one.board.fills and two.board.fills and office.board.fills)
            morning(server, one, two, office)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
