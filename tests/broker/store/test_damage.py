"""Damage stops the start and is never made worse; `check` names it and `repair` gets round it."""

import json

import pytest
from click.testing import CliRunner

from amqpg.broker.model.storage import BindingSpec, ExchangeSpec
from amqpg.broker.store import StoreDamaged, StoreError, check, repair, stored_topology
from amqpg.cli import main
from tests.broker.store.driver import Driver, files, logs, message, peek, write_files
from tests.broker.store.workload import Workload, recovered_state

pytestmark = pytest.mark.usefixtures("disk")

BODIES = [b"old-1", b"old-2", b"old-3", b"new-1", b"new-2"]


@pytest.fixture
def whole(path):
    """A manifest, a sealed segment and a head."""
    with Driver(path) as driver:
        driver.store.add_exchange(ExchangeSpec("/", "shop", "topic"))
        driver.publish(*BODIES[:2])
        driver.store.add_binding(BindingSpec("/", "shop", "q"))
        driver.publish(BODIES[2])
    with Driver(path) as driver:
        driver.publish(*BODIES[3:])
    return files(path)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def spoil(path, text):
    [file] = [file for file in logs(path) if text in file.read_bytes()]
    data = file.read_bytes()
    file.write_bytes(flipped(data, data.index(text)))
    return file


def salvage(path):
    report = repair(path, write_files(path.with_name("repaired"), {}))
    with Driver(path.with_name("repaired")) as driver:
        state = recovered_state(driver)
    counts = {name: sum(map(len, subqueues.values())) for name, subqueues in state[0].items()}
    assert {queue.name: queue.messages for queue in report.queues} == counts
    return state


def test_a_flipped_bit_anywhere_before_the_last_commit_stops_the_start(path, whole):
    head = logs(path)[-1].name
    last_commit = whole[head].rindex(whole[head][16:24])
    for name, data in whole.items():
        # A bad commit counts as torn unless the mark and offset of a later one follow it.
        for at in range(last_commit if name == head else len(data)):
            damaged = whole | {name: flipped(data, at)}
            with pytest.raises(StoreDamaged) as raised:
                Driver(write_files(path, damaged))
            assert files(path) == damaged
            [damage] = check(path).damage
            assert damage.file == name and damage.offset <= at
            assert f"{path / name} is damaged at offset {damage.offset}:" in str(raised.value)
            if at % 3 == 0:
                queues, _, _ = salvage(path)
                kept = [body for subqueues in queues.values() for body in subqueues.get(0, [])]
                assert kept == [body for body in BODIES if body in kept]
                assert len(kept) >= (5 if name == "manifest" else 3)
                assert files(path) == damaged


@pytest.mark.parametrize("which", range(3))
def test_a_missing_file_stops_the_start(path, whole, which):
    name = sorted(whole)[which]
    (path / name).unlink()
    with pytest.raises(StoreDamaged, match=f"{name} is damaged at offset 0: the file is missing"):
        Driver(path)
    assert salvage(path)[0] == {"q": {0: [BODIES[3:], BODIES[:3], BODIES][which]}}


def test_an_outdated_manifest_stops_the_start_and_repair_keeps_the_newer_log(path, tmp_path):
    with Driver(path) as driver:
        driver.publish(b"old")
    outdated = (path / "manifest").read_bytes()
    with Driver(path) as driver:
        driver.publish(b"new")
        driver.publish(b"elsewhere", queue="other")
    (path / "manifest").write_bytes(outdated)
    before = files(path)
    with pytest.raises(StoreDamaged, match=r"manifest is damaged .* older than 000000000002-"):
        Driver(path)
    assert files(path) == before
    repair(path, tmp_path / "repaired")
    with Driver(tmp_path / "repaired") as driver:
        assert driver.bodies() == [b"old", b"new"]
        assert driver.bodies("other") == [b"elsewhere"]


def test_a_missing_manifest_is_noticed_though_the_log_is_empty(path):
    with Driver(path) as driver:
        driver.subqueue()
    with Driver(path):  # the queue is now in the manifest alone
        crashed = files(path)
    (path / "manifest").unlink()
    [head] = crashed.keys() - {"manifest"}
    (path / head).write_bytes(crashed[head])
    with pytest.raises(StoreDamaged, match=r"manifest is damaged .* missing"):
        Driver(path)


def test_a_sealed_segment_that_lost_whole_commits_stops_the_start(path, whole):
    sealed = logs(path)[0]
    data = sealed.read_bytes()
    size = data.rindex(data[16:24])
    sealed.write_bytes(data[:size])
    with pytest.raises(StoreDamaged, match=f"offset {size}: the file has {size} bytes, not"):
        Driver(path)


def test_the_topology_can_be_read_without_a_broker_unless_there_is_damage(path, whole):
    assert stored_topology(path).bindings == [BindingSpec("/", "shop", "q")]
    assert files(path) == whole
    spoil(path, b"old-2")
    with pytest.raises(StoreDamaged):
        stored_topology(path)


def test_repair_loses_only_the_message_that_was_hit(path, whole):
    spoil(path, b"old-2")
    assert salvage(path) == ({"q": {0: [BODIES[0], *BODIES[2:]]}}, {"shop"}, {"shop"})


def test_repair_keeps_the_original_when_its_dead_letter_was_hit(path):
    with Driver(path) as driver:
        driver.publish(b"original")
        driver.subqueue().forget(driver.take(driver.subqueue()))
        driver.publish(b"letter", queue="dead")
    spoil(path, b"letter")
    assert salvage(path)[0] == {"q": {0: [b"original"]}, "dead": {}}


def test_repair_finds_a_home_for_messages_whose_queue_was_hit(path):
    with Driver(path) as driver:
        driver.subqueue("orders", 3).append(message(b"urgent", priority=3))
        driver.store.add_binding(BindingSpec("/", "amq.topic", "orders"))
        driver.sync()
    spoil(path, b"orders")
    assert salvage(path) == ({"recovered.1": {3: [b"urgent"]}}, set(), set())


def test_repair_keeps_the_later_queue_when_a_deletion_was_hit(path):
    with Driver(path) as driver:
        driver.publish(b"deleted")
        start = logs(path)[-1].stat().st_size
        driver.delete("q")
        driver.sync()
        end = logs(path)[-1].stat().st_size
        driver.publish(b"kept")
    data = logs(path)[-1].read_bytes()
    logs(path)[-1].write_bytes(data[:start] + bytes(end - start) + data[end:])
    assert salvage(path)[0] == {"q": {0: [b"kept"]}}


def test_repair_of_a_sound_directory_changes_nothing(small, path):
    with Driver(path) as driver:
        workload = Workload(driver, 3)
        while driver.store.stats()["compactions"] < 2:
            workload.turn()
            driver.sync()
    assert salvage(path) == workload.history[-1]

    (path / "manifest").unlink()
    salvaged = {
        b
        for subqueues in salvage(path)[0].values()
        for subqueue in subqueues.values()
        for b in subqueue
    }
    alive = workload.history[-1][0].values()
    assert salvaged >= {
        body for subqueues in alive for subqueue in subqueues.values() for body in subqueue
    }


def test_repair_never_writes_among_other_files(path, whole):
    with pytest.raises(StoreError, match="is not an empty directory"):
        repair(path, path)
    assert files(path) == whole


def test_damage_met_while_running_fails_the_store_and_is_not_delivered(path, whole, eventually):
    with Driver(path) as driver:
        file = spoil(path, b"old-1")
        assert peek(driver.subqueue()) is None
        assert f"{file} is damaged at offset" in eventually(lambda: driver.store.failure)
        assert peek(driver.subqueue()) is None
        assert not driver.publish(b"more")


def test_compaction_does_not_give_damage_a_new_checksum(small, path):
    with Driver(path) as driver:
        driver.publish(b"precious", queue="idle")
        file = spoil(path, b"precious")
        while not driver.store.failure:
            assert driver.store.stats()["compactions"] == 0
            driver.subqueue().append(message(bytes(500)))
            driver.drain()
            driver.sync()
    assert [damage.file for damage in check(path).damage] == [file.name]


def run(*arguments):
    return CliRunner().invoke(main, ["store", *map(str, arguments)], catch_exceptions=False)


def test_the_check_command(path, whole):
    result = run("check", path)
    assert (result.exit_code, result.output.splitlines()) == (
        0,
        [
            "holds: exchanges 1, bindings 1, queues 1, messages 5",
            "  queue 'q' in vhost '/': 5",
            "No damage.",
        ],
    )
    file = spoil(path, b"old-1")
    result = run("check", path)
    assert result.exit_code == 1
    assert f"damage: {file.name} at offset 16: a commit fails its checksum" in result.output
    result = run("check", "--json", path)
    assert result.exit_code == 1
    assert json.loads(result.output)["damage"] == [
        {"file": file.name, "offset": 16, "problem": "a commit fails its checksum"}
    ]


def test_the_repair_command(path, whole, tmp_path):
    spoil(path, b"old-1")
    result = run("repair", "--json", path, tmp_path / "new")
    assert result.exit_code == 0
    assert json.loads(result.output)["queues"] == [{"vhost": "/", "name": "q", "messages": 4}]
    assert run("check", tmp_path / "new").exit_code == 0
    assert "messages 4" in run("repair", path, tmp_path / "other").output


def test_the_commands_fail_in_one_line(path, tmp_path):
    with Driver(path):
        for arguments, text in [
            (["check", path], "is in use by another broker"),
            (["repair", path, tmp_path / "new"], "is in use by another broker"),
            (["check", tmp_path], "is not a data directory"),
            (["repair", path, tmp_path], "is not an empty directory"),
        ]:
            result = run(*arguments)
            [line] = result.output.splitlines()
            assert result.exit_code == 1 and text in line


def test_a_queue_name_cannot_drive_the_terminal(path):
    with Driver(path) as driver:
        driver.publish(b"", queue="\x1b[2J\n\udcff")
    assert r"'\x1b[2J\n\udcff'" in run("check", path).output
