"""The fuel station: its demo, and its server and tills as processes, driven at their consoles."""

import signal
from urllib.parse import urlsplit

import pytest

import amqpg
from tests.support.processes import reserved_port
from tests.support.proxy import Proxy


class Station:
    def __init__(self, checkout, directory, port):
        self._checkout, self._directory, self._port = checkout, directory, port

    def open(self):
        script = "fuel_station/server.py"
        self.server = self._checkout.start(script, self._directory, "--port", self._port)
        self.server.shows("open on port")

    def enrol(self, name):
        return self.server.enter(f"enrol {name}", "amqp://")

    def till(self, url, expect="took a snapshot"):
        till = self._checkout.start("fuel_station/till.py", self._directory, url=url)
        till.shows(expect)
        return till


@pytest.fixture
def station(checkout, tmp_path):
    with reserved_port() as port:
        station = Station(checkout, tmp_path / "station", port)
        station.open()
        station.server.enter("fill 4 6250", "version 1")
        yield station


def test_the_demo_tells_its_story(checkout):
    lines = checkout.run("fuel_station/demo.py")
    fill = "fill 1, pump 4, 62.50:"
    assert [line for line in lines if line.partition(" ")[0].endswith("<")] == [
        f"server< {fill} due",
        f"till-1< {fill} held by till-1",
        "till-2< refused: fill 1 is held by till-1",
        f"till-1< {fill} sold by till-1",
        f"till-1< {fill} due",
        f"till-2< {fill} held by till-2",
        "till-2< done",
        "server< present: office, till-1",
        "till-1< refused: only till-2 or a supervisor may release fill 1",
        f"office< {fill} due",
        "till-2< fill 1 is sold offline, and queued for the server",
        f"till-1< {fill} sold by till-1",
        "till-2< done",
        f"office< {fill} FLAGGED, sold by till-1 and till-2",
        f"office< {fill} sold by till-1",
    ]
    assert "till-1: took a snapshot at version 1" in lines
    assert f"till-1: version 8: {fill} FLAGGED, sold by till-1 and till-2" in lines


def test_a_till_that_missed_changes_sees_the_gap_and_mends_it(station):
    with Proxy(station.enrol("till-1")) as proxy:
        till = station.till(proxy.url)
        station.server.enter("tills", "present: till-1")
        proxy.refuse()
        proxy.cut()
        station.server.shows("till-1 has left")
        station.server.enter("fill 2 1005", "version 2")
        proxy.restore()
        till.shows("a gap: the server is at version 2, and this till at 1")
        till.shows("took a snapshot at version 2")
        till.enter("fills", "fill 2, pump 2, 10.05: due")
        station.server.enter("fill 3 700", "version 3")
        till.shows("version 3: fill 3, pump 3, 7.00: due")
        assert till.output.count("a gap") == 1


def test_an_offline_sale_outlives_a_crash_of_both_server_and_till(station):
    url = station.enrol("till-1")
    till = station.till(url)
    station.server.kill()
    till.enter("sell 1", "sold offline")
    till.enter("sell 1", "refused: this till has sold fill 1 already")
    till.enter("sell 2", "refused: the server cannot be reached")
    till.kill()

    till = station.till(url, expect="plug:")
    till.enter("fills", "1 sales queued")
    station.open()
    station.server.shows("version 2: fill 1, pump 4, 62.50: sold by till-1")
    till.shows("took a snapshot")
    till.finish()
    station.server.process.send_signal(signal.SIGINT)
    station.server.finish()


def test_a_sale_whose_answer_was_lost_counts_once(station, eventually):
    with Proxy(station.enrol("till-1")) as proxy:
        till = station.till(proxy.url)
        proxy.cut_at(b'"state":"sold"', "down")  # Both the reply and the announcement.
        till.enter("sell 1", "sold offline")
        proxy.restore()
        till.shows("took a snapshot at version 2")
        eventually(lambda: till.enter("fills", "queued") == "0 unsettled, 0 sales queued")

        # Sales are reconciled in order, so once this one is in, so is the repeat of the first.
        station.server.enter("fill 2 1005", "version 3")
        till.shows("version 3")
        till.enter("unplug", "done")
        till.enter("sell 2", "sold offline")
        till.enter("plug", "done")
        station.server.shows("version 4: fill 2, pump 2, 10.05: sold by till-1")
    assert "FLAGGED" not in station.server.output


def test_mistakes_at_a_console_are_refused_and_change_nothing(station):
    server, till = station.server, station.till(station.enrol("till-1"))
    server.enter("fill 4 lots", "usage: fill PUMP CENTS")
    server.enter("fill 4 -5", "refused: a pump is 1 to 99")
    server.enter("enrol server", "refused: a name has")
    server.enter("enrol till-2 owner", "refused: the role is")
    till.enter("refuel", "sell FILL")
    till.enter("sell", "usage: sell FILL")
    till.enter(f"sell {10**30}", "refused: there is no fill")
    till.enter("release 1", "refused: fill 1 is not held")
    till.enter("reverse 1", "refused: till-1 has no sale of fill 1")
    till.enter("sell 1", "version 2: fill 1, pump 4, 62.50: sold by till-1")
    till.enter("sell 1", "refused: fill 1 is sold")
    till.enter("reverse 1 till-2", "refused: only a supervisor")
    till.finish()
    server.finish()


def test_a_till_needs_its_key_and_can_act_only_as_itself(station):
    url = station.enrol("till-1")
    station.enrol("office supervisor")
    for login in ("guest:guest", "server:wrong", "till-1:wrong"):
        with pytest.raises(amqpg.AuthenticationError):
            amqpg.Connection(f"amqp://{login}@127.0.0.1:{urlsplit(url).port}/").open()

    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        assert "refused" in channel.call("commands", "hold", json={"fill_id": 1}).json()
        with pytest.raises(amqpg.Error, match="user_id"):
            channel.call("commands", "hold", json={"fill_id": 1}, user_id="office")
        for exchange in ("changes", "sales.office", ""):
            with pytest.raises(amqpg.Error, match="ACCESS_REFUSED"):
                channel.publish(exchange, "sales", json={})
        with pytest.raises(amqpg.AccessRefused):
            channel.get("commands")
    assert "version 2" not in station.server.output


@pytest.mark.parametrize("url", [None, "amqp://till-1:key@[127.0.0.1/"])
def test_a_till_without_a_usable_url_says_so(checkout, url):
    till = checkout.start("fuel_station/till.py", "sales", url=url)
    till.finish(code=2)
    assert "AMQP_URL" in till.errors
