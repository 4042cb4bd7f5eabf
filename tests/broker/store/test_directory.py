"""Who may open a data directory, and what its files look like."""

import stat
import struct
import subprocess
import sys
import zlib

import pytest

from amqpg.broker import Broker
from amqpg.broker.store import StoreError, StoreLocked, StoreTooNew, check
from tests.broker.store.driver import Driver, files, logs


def test_a_second_broker_is_refused_until_the_first_stops(path):
    with Broker(path, port=0), pytest.raises(StoreLocked, match=f"{path} is in use by another"):
        Broker(path, port=0).start()
    with Broker(path, port=0):
        pass


def test_a_newer_format_is_refused_untouched(path):
    Driver(path).store.close()
    header = b"amqpglog" + struct.pack("<I", 3)
    (path / "manifest").write_bytes(header + struct.pack("<I", zlib.crc32(header)) + b"anything")
    before = files(path)
    for attempt in (Driver, check):
        with pytest.raises(StoreTooNew, match=r"has format version 3, .* up to 2; upgrade amqpg"):
            attempt(path)
    assert files(path) == before


def test_only_the_owner_can_read_the_files(small, disk, path):
    with Driver(path) as driver:
        driver.publish(b"secret")
    with open(logs(path)[-1], "ab") as head:
        head.write(b"torn")
    with Driver(path) as driver:
        while not driver.store.stats()["compactions"]:
            driver.publish(b"idle")
            driver.publish(bytes(500), queue="busy")
            driver.drain("busy")
    assert stat.S_IMODE(path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o600}


def test_other_files_are_left_alone(path):
    path.mkdir()
    (path / "server.log").write_text("mine")
    for _ in range(2):
        Driver(path).store.close()
    assert (path / "server.log").read_text() == "mine"


def test_a_file_in_place_of_the_directory_is_a_clear_error(path):
    path.touch()
    with pytest.raises(StoreError, match=f"cannot use data directory {path}: .*Not a directory"):
        Driver(path)


def test_f_fullfsync_is_used_where_there_is_one(disk, path):
    commands = []
    disk.fcntl.F_FULLFSYNC = 51
    disk.fcntl.fcntl = lambda descriptor, command: commands.append(command)
    disk.watch(path)
    with Driver(path) as driver:
        commands.clear()
        assert driver.publish(b"one")
        assert commands == [51]
    assert not any(call == "sync" for call, _ in disk.calls)


def test_short_writes_are_completed(disk, path, monkeypatch):
    write = disk.pwritev
    monkeypatch.setattr(disk, "pwritev", lambda fd, parts, at: write(fd, [parts[0][:7]], at), False)
    with Driver(path) as driver:
        driver.publish(b"a body of some length")
    with Driver(path) as driver:
        assert driver.bodies() == [b"a body of some length"]


def test_a_commit_of_more_pieces_than_one_call_takes(disk, path):
    bodies = [b"%4d" % number * 4096 for number in range(600)]
    with Driver(path) as driver:
        assert driver.publish(*bodies)
    with Driver(path) as driver:
        assert driver.bodies() == bodies


FORK = """
from gevent import monkey; monkey.patch_all()
import os, sys
from amqpg.broker import Broker

broker = Broker(sys.argv[1], port=0)
broker.start()
ready, say_ready = os.pipe()
if os.fork():
    os.read(ready, 1)
    os._exit(0)  # as if killed
broker.stop()
os.write(say_ready, b"!")
sys.stdin.read()
"""


def test_a_forked_child_neither_writes_nor_keeps_the_lock(path):
    with subprocess.Popen([sys.executable, "-c", FORK, path], stdin=subprocess.PIPE) as parent:
        assert parent.wait(60) == 0
        assert not check(path).stopped_cleanly
