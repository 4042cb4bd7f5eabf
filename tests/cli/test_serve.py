import dataclasses
import fcntl
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
import trustme

import amqpg
from amqpg.broker import Broker, Settings
from amqpg.cli import serve as serving
from tests.broker.test_definitions import EXPORT, check_the_shop
from tests.support.management import API
from tests.support.peer import Peer


@pytest.fixture
def serve(spawn):
    def serve(*arguments, **options):
        process = spawn("serve", "--json", "--port", 0, *arguments, **options)
        process.ready = json.loads(process.stdout.readline() or process.stderr.read())
        return process

    return serve


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (0, b"")
    return err.decode()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_it_says_one_line_is_durable_and_stops_cleanly(spawn, tmp_path, eventually, number):
    process = spawn("serve", "--port", 0)
    line = process.stdout.readline().decode()
    url, directory = re.fullmatch(r"amqpg ready on (\S+) \(data in (.+)\)\n", line).groups()
    assert directory == str(tmp_path / "amqpg-data")
    with amqpg.Connection(url, reconnect=False) as connection:
        connection.channel().declare_queue("jobs")
        connection.channel().publish("", "jobs", b"kept")
        lines = stop(process, number).splitlines()
        assert all(" INFO " in line for line in lines)
        assert "logged in: user 'guest'" in lines[0] and lines[-1].endswith(" stopped")
        assert "320" in str(eventually(lambda: connection.last_error))
    with Broker(directory, port=0) as broker:
        assert [(m.body, m.redelivered) for m in broker.peek("jobs")] == [(b"kept", False)]


def test_sighup_with_nothing_to_reload_changes_nothing(serve):
    process = serve("--in-memory")
    with Peer(process.ready["url"]) as peer:
        channel = peer.open().channel()
        process.send_signal(signal.SIGHUP)
        assert channel.declare("alive") == "alive"
    stop(process)


def test_a_log_that_nobody_reads_holds_nothing_up(serve):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as log:
        log.write(bytes(fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)))
        process = serve("--in-memory", stderr=log)
        with Peer(process.ready["url"]) as peer:
            assert peer.open().channel().declare("alive") == "alive"
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize("is_long", [True, False])
def test_a_long_collection_freezes_its_survivors_but_no_cycle_of_a_call_under_way(is_long):
    script = f"""if True:
        import gc, weakref
        from amqpg.cli import garbage
        from amqpg.net.hub import io_hub

        class Cycle:
            def __init__(self):
                self.itself = self

        def grow():
            cycle = Cycle()
            return [[] for _ in range(200_000)], weakref.ref(cycle)

        garbage._LONG_COLLECTION = {-1 if is_long else 1000}
        garbage.Collector(io := io_hub()).start()
        kept, cycle = io.run(grow)
        io.run(int)
        print(gc.get_freeze_count() > len(kept), cycle() is None)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"{is_long} True\n"


@pytest.mark.parametrize("hook", [None, "--authenticator", "--authorizer"])
def test_nothing_is_frozen_after_the_start_if_a_users_function_runs(serve, tmp_path, hook):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, gc\natexit.register(lambda: print(len(gc.callbacks)))"
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = [hook, "operator:truth"] if hook else []
    process = serve("--in-memory", *flags, env={"PYTHONPATH": path})
    process.terminate()
    assert int(process.communicate(timeout=60)[0]) == (0 if hook else 1)


def test_every_broker_option_has_a_flag_and_a_variable():
    options = {option.name: option for option in serving.serve.params}
    spelled_otherwise = {"users": "user", "tls": "tls_certificate"}
    the_commands_own = {"io_thread", "on_recovery", "settings"}
    wanted = [
        *inspect.signature(Broker).parameters,
        *(f.name for f in dataclasses.fields(Settings)),
    ]
    assert {spelled_otherwise.get(name, name) for name in wanted} - the_commands_own <= set(options)
    assert all(option.envvar.startswith("AMQPG_SERVE_") for option in options.values())


def test_flags_and_variables_reach_the_broker_and_in_memory_writes_nothing(serve, tmp_path):
    env = {
        "AMQPG_SERVE_IN_MEMORY": "true",
        "AMQPG_SERVE_MEMORY_LIMIT": "2GiB",
        "AMQPG_SERVE_DISK_FREE_LIMIT": "1",
        "AMQPG_SERVE_VHOST": "a b",
    }
    process = serve("--status-port", 0, "--disk-free-limit", "5MB", env=env)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(process.ready["status_url"] + "stats.json") as response:
        stats = json.load(response)
    assert (stats["memory"]["limit"], stats["disk"]["limit"]) == (2**31, 5_000_000)
    assert stats["vhosts"] == ["/", "a", "b"]
    stop(process)
    assert list(tmp_path.iterdir()) == []


def test_it_raises_its_limit_of_descriptors(serve):
    process = serve("--in-memory", before=["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh"])
    soft, hard = psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft > 10_000 or soft == hard


def test_a_user_replaces_guest_over_tls_and_refused_names_stay_text(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    flags = "--in-memory --user app --password-file password --tls-certificate pem --tls-port 0"
    process = serve(*flags.split(), "--tls-only")
    assert process.ready["port"] is None

    def log_in(login):
        url = process.ready["url"].replace("//", f"//{login}@") + f"?cacertfile={tmp_path}/ca.pem"
        amqpg.Connection(url, reconnect=False).open().close()

    log_in("app:secret")
    for wrong in ("guest:guest", "a%0A%1B%5B2J:secret"):
        with pytest.raises(amqpg.AuthenticationError):
            log_in(wrong)
    lines = stop(process).splitlines()
    assert sum("refused the login" in line for line in lines) == 2
    assert all(line.isprintable() and re.search(" (INFO|WARNING) ", line) for line in lines)


def test_it_takes_an_authenticator_by_name(serve, tmp_path):
    (tmp_path / "logins.py").write_text("def check(login): return login.password == 'sesame'")
    url = serve("--in-memory", "--authenticator", "logins:check").ready["url"]
    amqpg.Connection(url.replace("//", "//anyone:sesame@"), reconnect=False).open().close()
    with pytest.raises(amqpg.AuthenticationError), amqpg.Connection(url, reconnect=False):
        pass


def test_what_stops_a_start_is_one_line(run, server, tmp_path):
    (tmp_path / "policy.json").write_text('{"queues": [], "policies": [{"name": "ha"}]}')
    assert "'ha'" in run("serve", "--port", 0, "--definitions", "policy.json", code=1)[1]
    assert not (tmp_path / "amqpg-data").exists()
    _, err = run("serve", "--in-memory", "--port", server.port, code=1)
    assert (err.count("\n"), "the port is in use" in err) == (1, True)


def test_definitions_load_and_are_exported_with_what_clients_added(serve, run, tmp_path):
    process = serve("--definitions", EXPORT)
    check_the_shop(process.ready["port"])
    assert "in use" in run("export", code=1)[1]
    stop(process)
    before = {file: file.read_bytes() for file in (tmp_path / "amqpg-data").iterdir()}

    run("export", "--output", "out.json", env={"AMQPG_SERVE_DEFINITIONS": str(EXPORT)})
    assert {file: file.read_bytes() for file in (tmp_path / "amqpg-data").iterdir()} == before
    assert (tmp_path / "out.json").stat().st_mode & 0o777 == 0o600
    with Broker.in_memory(port=0, definitions=tmp_path / "out.json") as copy:
        assert {q["name"] for q in copy.stats()["queues"]} == {
            "ledger",
            "emails",
            "scratch",
            "till.1",
        }
        check_the_shop(copy.port)
    assert "exists" in run("export", "--output", "out.json", code=1)[1]


def test_an_export_from_the_wrong_directory_fails(run):
    assert "amqpg-data" in run("export", code=1)[1]


def test_a_long_recovery_shows_progress_and_can_be_stopped(tmp_path, capsys, monkeypatch):
    with Broker(tmp_path, port=0) as broker, amqpg.Connection(broker.url) as connection:
        connection.channel().declare_queue("jobs")
    monkeypatch.setattr(serving, "_LONG_RECOVERY", 0)
    stop = amqpg.Signal()
    recovery = serving.RecoveryProgress(stop)
    with Broker(tmp_path, port=0, on_recovery=recovery.update) as broker:
        recovery.close()
        assert "recovering: 100%" in capsys.readouterr().err
        stop.set()
        with pytest.raises(serving.Stopped):
            broker.restart()
    with Broker(tmp_path, port=0) as broker:
        assert broker.peek("jobs") == []


def test_the_user_of_the_flag_manages_it_and_changes_are_logged(serve, run):
    flags = "--in-memory", "--management-port", 0, "--user", "ops"
    process = serve(*flags, env={"AMQPG_SERVE_PASSWORD": "secret"})
    api = API(process.ready["management_url"], login="ops:secret")
    assert api.declare("jobs") == 201
    assert api.using("guest:guest").request("GET", "whoami").status == 401
    assert "user 'ops' has declared queue 'jobs'" in stop(process)
    assert "needs --management-port" in run("serve", "--management-host", "::1", code=2)[1]
