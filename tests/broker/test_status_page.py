import pytest

import amqpg
from amqpg.broker import Permissions, User
from tests.support.browser import chromium
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get(url)
        eventually(lambda: self.texts("#state") == ["Running"])

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def rows(self):
        script = (
            "const heads = [...document.querySelectorAll('th')].map((e) => e.textContent);"
            "return [...document.querySelectorAll('tbody tr')].map((row) =>"
            "  Object.fromEntries(heads.map((head, at) => [head, row.cells[at].textContent])))"
        )
        return self.driver.execute_script(script)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def table(self, name):
        self.find(f"#tab-{name}").click()
        return self.rows()


@pytest.fixture(scope="module")
def driver():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(driver):
    yield Page(driver)
    driver.get("about:blank")
    driver.get_log("browser")


def test_tables_and_charts_follow_the_broker(start, page):
    broker = start(status_port=0)
    page.open(broker.status_url)
    assert page.texts("#empty") == ["There are no queues."]
    with amqpg.Connection(broker.url, name="worker") as connection:
        channel = connection.channel()
        channel.bind_queue(channel.declare_queue("jobs"), "amq.topic", "job.#")
        channel.consume("jobs", lambda _: None, prefetch=2, ack="manual")
        for _ in range(7):
            channel.publish("amq.topic", "job.new", b"a private body")
        eventually(lambda: page.texts("#depths .legend span") == ["Ready5", "Unacked2"])
        [queue], [consumer] = page.table("queues"), page.table("consumers")
        assert (queue["Queue"], queue["Ready"], queue["Size"]) == ("jobs", "5", "70 B")
        assert (consumer["Client"], consumer["Prefetch"]) == ("worker", "2")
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
    eventually(lambda: page.texts("#banner") == ["Publishers are paused: maintenance."])
    alarms = {row["Alarm"]: row["State"] for row in page.table("alarms")}
    assert alarms == {"manual": "raised", "memory": "clear"}
    assert page.driver.get_log("browser") == []
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"] for entry in loaded} == {
        broker.status_url + name for name in ("stats.json", "history.json")
    }

    broker.stop()
    eventually(lambda: page.texts("#state") == ["Unreachable"])
    broker.start()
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
            assert list(page.table(table)[0].values()).count(shown) == count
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
