import io
import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from tqdm import tqdm

from amqpg_outbox import Refused, Undeliverable
from amqpg_outbox.cli import main
from tests.outbox.conftest import on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.outbox.shop import Shop
from tests.support.processes import reserved_port

UNSET = dict.fromkeys(["DATABASE_URL", "AMQP_URL"])


@pytest.fixture
def cli(database_url):
    def cli(*arguments, code=0, **env):
        env = UNSET | {"DATABASE_URL": database_url} | env
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return cli


@pytest.fixture
def relay_process(database_url, url, bus):
    processes = []

    def start(*arguments, **env):
        env = {"DATABASE_URL": database_url, "AMQP_URL": url, "OUTBOX_EXCHANGE": bus.exchange} | env
        command = [sys.executable, "-m", "amqpg_outbox", "relay", *arguments]
        processes.append(
            subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()


def test_create_tables_makes_what_is_missing(cli, engine, sink):
    assert len(cli("create-tables", "--json")["created"]) == len(Shop(None).metadata.tables) - 1
    assert cli("create-tables") == "created nothing: all exist\n"
    assert cli("create-tables", "--name", "other", "--json")["created"][0] == "other_events"
    shop = Shop(engine)
    shop.add(1)
    assert shop.relay(sink).run_once() == 1


def test_status_shows_a_stuck_event_and_skip_frees_its_key(cli, shop, sink, eventually):
    sink.judge = lambda payload: Refused("no\n\x1b[2Jway") if payload == 1 else None
    stuck, _ = shop.add(1, 2, key="k")
    with shop.relay(sink, retry_delays=[1000]):
        eventually(lambda: shop.status().refused)
        status = cli("status", "--json")
        assert (status["pending"], status["refused"], status["dead"]) == (2, 1, 0)
        assert 0 < status["oldest_age"] < 100
        assert [(r["shards"], r["name"].rpartition(":")[2]) for r in status["relays"]] == [
            (64, str(os.getpid()))
        ]
        assert f"{stuck}  order.created  key k  1 attempts  Refused: no\\n\\x1b[2J" in cli("status")
    cli("skip", stuck)
    assert "no pending event" in cli("skip", stuck, code=1)
    assert shop.relay(sink).run_once() == 1
    assert cli("status", "--json")["dead"] == 1


def test_the_dead_table_can_be_listed_replayed_and_discarded(cli, shop, sink):
    sink.judge = lambda payload: Undeliverable("no queue")
    ids = shop.add(*range(250), key="k")
    shop.relay(sink).run_once()
    listing = cli("dead", "list", "--limit", "2", "--json")
    assert (listing["count"], [event["body"] for event in listing["events"]]) == (250, ["0", "1"])
    assert "either the ids of events or --all" in cli("dead", "discard", code=2)
    assert "only 1 of those 2" in cli("dead", "discard", ids[0], "missing", code=1)
    assert cli("dead", "replay", "--all", "--json") == {"replayed": 249}
    assert [event.id for event in shop.pending()] == ids[1:]


@on_sqlite
def test_long_work_shows_progress(cli, shop, sink, monkeypatch):
    screen = io.StringIO()
    at_once = {"file": screen, "disable": False, "delay": 0, "mininterval": 0}
    monkeypatch.setattr("tqdm.tqdm", lambda **options: tqdm(**options | at_once))
    sink.judge = lambda payload: Undeliverable("no queue")
    shop.add(*range(250))
    shop.relay(sink).run_once()
    assert cli("dead", "discard", "--all") == "discarded 250\n"
    assert "200/250" in screen.getvalue()


@on_postgresql
def test_the_tables_can_live_in_a_schema(cli, engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA billing")
    cli("create-tables", "--schema", "billing")
    assert cli("status", "--json", OUTBOX_SCHEMA="billing")["pending"] == 0
    assert "no table outbox_events" in cli("status", code=1)


@on_sqlite
def test_a_dead_queue_can_be_listed_replayed_and_discarded(cli, shop, bus, url):
    broken = shop.subscriber(bus, lambda *_: 1 / 0)
    broken.declare()
    for payload in "abc":
        bus.send(payload)
    broken.drain()

    def dead(*arguments, **options):
        return cli("dead", *arguments, "--queue", bus.queue, AMQP_URL=url, **options)

    assert "a  order.sent  key None  ZeroDivisionError: division by zero" in dead("list")
    assert dead("list", "--json")["events"][2]["died_at"].endswith("+00:00")
    assert dead("discard", "b") == "discarded 1\n"
    assert dead("replay", "--all") == "replayed 2\n"
    shop.subscriber(bus).drain()
    assert shop.effects() == ["a", "c"]
    assert "404" in cli("dead", "list", "--queue", "missing", AMQP_URL=url, code=1)


@on_our_broker
def test_purge_deletes_only_rows_of_that_age_and_subscriber(cli, shop, bus):
    for name in ("one", "two", "three"):
        subscriber = shop.subscriber(bus, name=name)
        subscriber.declare()
        bus.send("a")
        subscriber.drain()
    assert cli("purge", "--older-than-days", "1") == "purged 0\n"
    assert cli("purge", "--older-than-days", "0", "--subscriber", "two") == "purged 1\n"
    assert cli("purge", "--older-than-days", "0", "--json") == {"purged": 2}


@on_our_broker
@on_sqlite
def test_relay_once_delivers_and_exits(cli, shop, bus, url):
    bus.bind()
    shop.add(1, 2)
    arguments = ["relay", "--once", "--exchange", bus.exchange, "--amqp-url", url, "--json"]
    assert (cli(*arguments), bus.depth()) == ({"delivered": 2}, 2)


@on_our_broker
def test_the_relay_drains_on_sigterm(shop, bus, proxy, relay_process, eventually):
    bus.bind()
    process = relay_process("--poll-interval", "0.05", "--lease", "600", AMQP_URL=proxy.url)
    shop.add(1)
    eventually(lambda: not shop.pending(), 60)
    proxy.hold("down")
    shop.add(2)
    eventually(lambda: bus.depth() == 2)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    proxy.restore()
    assert process.wait(60) == 0
    assert (shop.pending(), shop.status().relays, bus.depth()) == ([], [], 2)


@on_our_broker
@on_servers
def test_a_relay_that_is_stopped_by_a_signal_is_replaced(shop, bus, relay_process, eventually):
    bus.bind()
    shop.add_keyed("abc", each=300)
    process = relay_process("--lease", "0.5")
    eventually(bus.depth, 60)
    process.send_signal(signal.SIGSTOP)
    shop.add_keyed("def", each=1)
    with shop.relay(bus.sink()):
        eventually(lambda: not shop.status().pending, 60)


@on_our_broker
@on_sqlite
def test_a_wrong_password_ends_the_relay_and_is_not_shown(shop, url, relay_process):
    process = relay_process(AMQP_URL=url.replace("//", "//guest:s3cret@"))
    assert process.wait(60) == 3
    errors = process.stderr.read()
    assert errors.splitlines()[-1].startswith("Error: ")
    assert "s3cret" not in errors
    assert "Traceback" not in errors


@on_sqlite
def test_mistakes_get_one_line_with_the_mend(cli, engine, tmp_path):
    assert "no database file" in cli("status", code=1)
    assert list(tmp_path.iterdir()) == []
    engine.connect().close()
    assert "amqpg-outbox create-tables" in cli("status", code=1)
    assert "set DATABASE_URL" in cli("status", DATABASE_URL=None, code=2)
    assert "set AMQP_URL" in cli("dead", "list", "--queue", "q", code=2)
    with reserved_port() as port:
        for url, complaint in [
            (f"postgres://u:s3cret@127.0.0.1:{port}/db", "refused"),
            ("postgresql+unknown://u:s3cret@127.0.0.1/db", "use postgresql+psycopg://"),
            (f"postgresql+psycopg://u:a@s3cret@127.0.0.1:{port}/db", "percent-encode"),
            ("s3cret", "percent-encode"),
            (f"postgresql+psycopg://u:s3cret@127.0.0.1:{port}/db", "refused"),
            (f"mysql+pymysql://u:s3cret@127.0.0.1:{port}/db", "refused"),
        ]:
            code = {"percent-encode": 2, "refused": 3}.get(complaint, 1)
            said = cli("status", DATABASE_URL=url, code=code)
            assert complaint in said.splitlines()[-1]
            assert "s3cret" not in said


@pytest.mark.parametrize("flag", ["--url", "--amqp-url"])
def test_both_commands_take_the_same_flag_and_exit_alike_without_a_broker(flag):
    with reserved_port() as port:
        for command in ("amqpg consume q", "amqpg_outbox dead list --queue q"):
            arguments = [sys.executable, "-m", *command.split(), flag, f"amqp://127.0.0.1:{port}"]
            done = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
            assert done.returncode == 3
            assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1
