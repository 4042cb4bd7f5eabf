"""Moving a backlog with a policy. It takes a while, and nothing done meanwhile may lose a part."""

import json

import pytest

from amqpg.broker.store.disk import DiskStore
from tests.support.management import API
from tests.support.peer import Peer
from tests.support.waiting import eventually

BACKLOG = 3000
MOVE = {
    "pattern": "^old$",
    "definition": {"max-length": 0, "dead-letter-exchange": "", "dead-letter-routing-key": "new"},
}


@pytest.fixture
def backlog(ours, tmp_path):
    """`backlog(**options)` is a broker whose queue `old` has a backlog on disk, and its API."""

    def backlog(**options):
        broker, api = ours(tmp_path / "data", **options)
        api.declare("old")
        with Peer(broker.url) as peer:
            channel = peer.open().channel()
            peer.write(channel.encode("", "old", "x", delivery_mode=2) * BACKLOG)
            eventually(lambda: channel.depth("old") == BACKLOG)
        broker.restart()
        return broker, API(broker.management_url)

    return backlog


def once_moved(api):
    """How many messages `new` has, as soon as `old` has none."""
    eventually(lambda: not api.get("queues/{v}/old")["messages"])
    return api.get("queues/{v}/new")["messages"]


def test_dead_letters_that_wait_for_the_disk_are_counted_and_outlast_their_policy(
    backlog, monkeypatch
):
    _, api = backlog()
    api.declare("new")
    with monkeypatch.context() as slow_disk:
        slow_disk.setattr(DiskStore, "has_room_for", lambda store, size: False)
        api.put("policies/{v}/move", MOVE)
        eventually(lambda: not api.get("queues/{v}/old")["messages_ready"])
        api.delete("policies/{v}/move")
        assert api.get("queues/{v}/old")["messages"] == api.get("vhosts/{v}")["messages"] == BACKLOG
    assert once_moved(api) == BACKLOG


@pytest.mark.parametrize("way", ["import", "reload"])
def test_a_files_policies_take_effect_after_its_queues_exist(backlog, tmp_path, way):
    path = tmp_path / "definitions.json"
    path.write_text('{"queues": []}')
    broker, api = backlog(definitions=path)
    others = [{"name": f"other-{number}", "durable": False} for number in range(1000)]
    document = {"policies": [{"name": "move", **MOVE}], "queues": [*others, {"name": "new"}]}
    if way == "import":
        api.post("definitions", document)
    else:
        path.write_text(json.dumps(document))
        broker.reload_definitions()
    assert once_moved(api) == BACKLOG
