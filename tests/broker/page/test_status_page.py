import pytest

import amqpg
from amqpg.broker import Permissions, User
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop


def test_tables_and_charts_follow_the_broker(start, page):
    broker = start(status_port=0)
    page.open(broker.status_url)
    page.shows("#welcome pre", f"amqp://USER:PASSWORD@127.0.0.1:{broker.port}/%2F")
    assert page.texts("#empty") == ["There are no queues."]
    with amqpg.Connection(broker.url, name="worker") as connection:
        channel = connection.channel()
        channel.bind_queue(channel.declare_queue("jobs"), "amq.topic", "job.#")
        channel.consume("jobs", lambda _: None, prefetch=2, ack="manual")
        for _ in range(7):
            channel.publish("amq.topic", "job.new", b"a private body")
        eventually(
            lambda: page.refresh() or page.texts("#depths .legend span") == ["Ready5", "Unacked2"]
        )
        assert page.texts("#welcome") == []
        [queue], [consumer] = page.table("queues"), page.table("consumers")
        assert (queue["Queue"], queue["Ready"], queue["Size"]) == ("jobs", "5", "70 B")
        assert (consumer["Client"].split()[0], consumer["Prefetch"]) == ("worker", "2")
        assert {row["User"] for row in page.table("connections")} == {"guest"}
        [binding] = page.table("bindings")
        assert (binding["Type"], binding["Routing key"]) == ("topic", "job.#")

        def shows_a_rate():
            channel.publish("amq.topic", "job.new")
            return page.texts("#rates .legend b")[0] != "0"

        eventually(shows_a_rate)
    assert [len(page.texts(f"#{chart} .curve")) for chart in ("rates", "depths")] == [3, 2]
    assert "private" not in page.driver.page_source

    broker.raise_alarm("maintenance")
    page.refresh()
    eventually(lambda: page.texts("#banner") == ["Publishers are paused: maintenance."])
    alarms = {row["Alarm"]: row["State"] for row in page.table("alarms")}
    assert alarms == {"manual": "raised", "memory": "clear"}
    assert [
        line for line in page.driver.get_log("browser") if broker.status_url in line["message"]
    ] == []
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"] for entry in loaded} == {
        broker.status_url + name for name in ("stats.json", "history.json")
    }

    broker.stop()
    page.refresh()
    eventually(lambda: page.texts("#state") == ["Unreachable"])
    broker.start()
    page.refresh()
    eventually(lambda: page.texts("#state") == ["Running"])


def test_names_stay_text(start, page):
    name = "</td></script><img src=x><b>&amp;\u202e"
    shown = name.replace("\u202e", r"\u{202e}")
    broker = start(status_port=0)
    with amqpg.Connection(broker.url, name=name) as connection:
        channel = connection.channel()
        channel.declare_exchange(name)
        channel.bind_queue(channel.declare_queue(name), name, name)
        channel.consume(name, print)
        page.open(broker.status_url)
        for table, count in {"queues": 1, "consumers": 2, "connections": 1, "bindings": 3}.items():
            assert "".join(page.table(table)[0].values()).count(shown) == count
            assert page.texts("img, td b") == []


def test_a_thousand_queues_are_paged_sorted_and_filtered(start, page):
    queues = [{"name": f"q{number}"} for number in range(1000)]
    broker = start(status_port=0, definitions={"queues": queues})
    with amqpg.Connection(broker.url) as connection:
        connection.channel().publish("", "q777")
    page.open(broker.status_url)

    def names():
        return [row["Queue"] for row in page.rows()]

    assert names() == ["q777", *(f"q{number}" for number in range(49))]
    assert page.texts("#range")[0].endswith("50 of 1,000")
    page.find("th.name button").click()
    page.find("#next").click()
    assert names() == [f"q{number}" for number in range(50, 100)]
    page.driver.refresh()
    eventually(lambda: names()[:1] == ["q50"])
    page.find("#filter").send_keys("Q99")
    assert names() == ["q99", *(f"q99{number}" for number in range(10))]


def test_a_login_carries_over_to_the_pages_own_requests(start, page):
    broker = start(
        status_port=0,
        status_host="0.0.0.0",
        users=[User("ann", "secret", permissions={"a": Permissions(".*", ".*", ".*")})],
        vhosts=["a", "b"],
        definitions={"queues": [{"vhost": name, "name": name} for name in "ab"]},
    )
    page.open(broker.status_url.replace("//", "//ann:secret@"))
    assert [row["Queue"] for row in page.rows()] == ["a"]


def test_a_refused_login_is_called_that(ours, page):
    broker, api = ours(status_host="0.0.0.0")
    api.put("users/ann", {"password": "secret", "tags": ""})
    api.put("permissions/{v}/ann", {"configure": "", "write": "", "read": ""})
    page.open(broker.status_url.replace("//", "//ann:secret@"))
    api.delete("permissions/{v}/ann")
    page.refresh()
    assert page.texts("#state") == ["Login refused"]


def test_a_full_store_is_not_running(start, page, tmp_path):
    broker = start(tmp_path, status_port=0, max_store_bytes=1 << 20)
    with amqpg.Connection(broker.url) as connection, pytest.raises(amqpg.Nacked):
        channel = connection.channel()
        channel.declare_queue("jobs")
        for _ in range(100):
            channel.publish("", "jobs", bytes(200_000))
    page.open(broker.status_url, "Store full")
    page.shows("#banner", "Persistent publishes are refused")


def test_a_queues_view_tells_its_settings_its_losses_and_who_holds_what(ours, page):
    broker, api = ours()
    api.declare("jobs", x_max_length=3)
    api.put("policies/{v}/slow", {"pattern": "^jobs$", "definition": {"message-ttl": 600_000}})
    api.post("bindings/{v}/e/amq.topic/q/jobs", {"routing_key": "job.#"})
    for _ in range(5):
        api.publish("jobs")
    with (
        amqpg.Connection(broker.url, name="twin") as one,
        amqpg.Connection(broker.url, name="twin") as other,
    ):
        channels = one.channel(), other.channel()
        held = [channels[at].get("jobs") for at in (0, 0, 1)]
        page.open(broker.status_url)
        clients = {row["Client"]: row["Unacked"] for row in page.table("connections")}
        assert sorted(count for count in clients.values() if count != "0") == ["1", "2"]
        page.table("queues")
        page.click("jobs")
        page.shows("#detail .tiles .card", f"Unacked{len(held)}")
        holders = page.rows("#holders")
        assert {row["By a get or a cancelled consumer"] for row in holders} == {"1", "2"}
        assert len({row["Client"] for row in holders}) == 2
    page.shows("#detail .tiles .card", "Dropped2")
    assert page.texts("#settings dl") == ["x-max-length3", "message-ttl600000"]
    assert [row["Routing key"] for row in page.rows("#bindings")] == ["job.#"]


def test_it_names_the_commands_for_a_dead_queue_and_offers_nothing(ours, page):
    broker, api = ours()
    for name in ("it's.dead", "mail.dead", "mail.released", "morgue"):
        api.declare(name)
    api.declare("work", x_dead_letter_exchange="", x_dead_letter_routing_key="morgue")
    api.declare(
        "work.retry.5", x_message_ttl=5, x_dead_letter_exchange="", x_dead_letter_routing_key="work"
    )
    api.publish("it's.dead", "a private body")
    page.open(broker.status_url)
    assert [row["Queue"] for row in page.table("dead")] == ["it's.dead", "mail.dead", "morgue"]
    page.click("it's.dead")
    page.shows("#messages pre", "amqpg move 'it'\\''s.dead' 'it'\\''s'")
    assert page.texts("main button") == []
    assert "private" not in page.driver.page_source
    page.go("queue/%2F/mail.dead")
    page.shows("#messages pre", "amqpg-outbox dead replay --queue mail --all")


def test_a_selected_name_stays_selected_while_its_row_changes_and_moves(ours, page):
    broker, api = ours()
    for name in "abc":
        api.declare(name)
    page.open(broker.status_url)
    page.run(
        "getSelection().selectAllChildren(document.querySelector('#list tr:nth-child(3) bdi'))"
    )
    api.publish("c")
    page.refresh()
    assert [row["Queue"] + row["Ready"] for row in page.rows()] == ["c1", "a0", "b0"]
    assert page.run("return String(getSelection())") == "c"


def test_each_tab_has_its_own_filter_which_back_and_reload_restore(ours, page):
    broker, api = ours()
    for name in ("jobs", "mail"):
        api.declare(name)
    page.open(broker.status_url)
    page.find("#filter").send_keys("mai")
    assert [row["Alarm"] for row in page.table("alarms")] == ["memory"]
    page.driver.back()
    eventually(lambda: [row.get("Queue") for row in page.rows()] == ["mail"])
    assert page.find("#filter").get_property("value") == "mai"
    page.click("mail")
    page.driver.refresh()
    page.shows(".title", "mail")


def test_joiners_are_spelling_in_persian_and_a_disguise_in_ascii(ours, page):
    broker, api = ours()
    for name in ("پیش\u200cخرید", "job\u200cs"):
        api.declare(name)
    page.open(broker.status_url)
    assert {row["Queue"] for row in page.rows()} == {"پیش\u200cخرید", r"job\u{200c}s"}
