"""`amqpg serve` under a supervisor: its configuration file, reloads and systemd's notifications."""

import datetime
import json
import signal
import socket
import ssl

import pytest
import trustme

import amqpg
from amqpg.broker import Broker
from amqpg.broker.access.control import AccessControl, Login
from amqpg.broker.model.registry import Registry
from tests.support.management import API


def test_a_file_gives_flags_and_a_flag_wins(spawn, tmp_path):
    (tmp_path / "etc").mkdir()
    text = 'port = 1\r\ndata-dir = "kept"\r\nvhost = ["a b"]\r\njson = true\r\ntls_only = false\r\n'
    (tmp_path / "etc/amqpg.toml").write_text(text + 'memory-limit = "2GiB"', encoding="utf-8-sig")
    process = spawn("serve", "--config", "etc/amqpg.toml", "--port", 0)
    ready = json.loads(process.stdout.readline() or process.stderr.read())
    assert ready["data_dir"] == str(tmp_path / "etc/kept") and ready["port"] != 1
    with amqpg.Connection(ready["url"].replace("%2F", "a%20b")) as connection:
        connection.channel().declare_queue("here")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("prot = 1", "unknown key 'prot'; did you mean 'port'?"),
        ("port = 1.5", "bad value for 'port'"),
        ("in-memory = 'no'", "bad value for 'in-memory'"),
        ("heartbeat = -1", "heartbeat must be"),
        ("port = 1 2", "line 2"),
    ],
)
def test_a_mistake_in_the_file_is_named(run, tmp_path, line, words):
    (tmp_path / "amqpg.toml").write_text(f"# ours\n{line}\n")
    assert words in run("serve", "--config", "amqpg.toml", code=2)[1]


def test_sighup_reloads_and_systemd_is_told(spawn, tmp_path, monkeypatch):
    authority, now = trustme.CA(), datetime.datetime.now()
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)

    def write(days, queue):
        issued = authority.issue_cert("127.0.0.1", not_after=now + datetime.timedelta(days))
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
        entry = {"vhost": "/", "name": queue, "durable": True}
        (tmp_path / "d.json").write_text(json.dumps({"queues": [entry]}))

    def reload():
        process.send_signal(signal.SIGHUP)
        assert systemd.recv(100).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert systemd.recv(100) == b"READY=1"

    def served():
        port = int(ready["tls_url"].split(":")[2].split("/")[0])
        with trusting.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as peer:
            peer.connect(("127.0.0.1", port))
            lasts = api.request("GET", "health/checks/certificate-expiration/1/months").status
            return peer.getpeercert()["serialNumber"], lasts

    write(5, "first")
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(60)
        flags = "--in-memory --json --port 0 --tls-port 0 --management-port 0"
        flags += " --tls-certificate cert.pem --definitions d.json"
        process = spawn("serve", *flags.split(), env={"NOTIFY_SOCKET": "notify"})
        assert systemd.recv(100) == b"READY=1"
        ready = json.loads(process.stdout.readline())
        api = API(ready["management_url"])
        with amqpg.Connection(ready["url"], reconnect=False) as connection:
            channel, old = connection.channel(), served()
            write(500, "second")
            reload()
            new = served()
            assert (old[1], new[1]) == (503, 200) and old[0] != new[0]
            for name in "cert.pem", "d.json":
                (tmp_path / name).write_text("{ broken")
            reload()
            assert served() == new
            channel.declare_queue("second", passive=True)
        process.terminate()
        assert systemd.recv(100) == b"STOPPING=1"
    err = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 0
    assert "certificates were not reloaded" in err and "definitions were not reloaded" in err


@pytest.mark.parametrize("allowed", [False, True])
def test_guest_comes_in_from_elsewhere_only_if_allowed(allowed):
    access = AccessControl(Registry(), lambda _: True, None, 30, allowed)
    assert access.admits(Login("guest", "guest", "192.0.2.7")) is allowed
    with Broker.in_memory(port=0, management_port=0, allow_remote_guest=allowed) as broker:
        answer = API(broker.management_url).request("GET", "whoami", headers={"Host": "broker"})
    assert answer.status == (200 if allowed else 401)
