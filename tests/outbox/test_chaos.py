import pytest

from tests.outbox import chaos
from tests.outbox.conftest import on_mariadb, on_sqlite
from tests.support.rabbitmq import RabbitMQ

pytestmark = [pytest.mark.interop, pytest.mark.timeout(400)]


@on_sqlite
def test_each_keys_events_take_effect_once_and_in_order_through_kills_and_freezes(
    database_url, tmp_path
):
    figures = chaos.run(database_url, tmp_path, events=600, faults=5, seed=1)
    assert (figures["committed"], figures["faults"]) == (600, dict.fromkeys(chaos.FAULTS, 1))
    assert figures["rolled back"] > 0


def test_the_same_holds_through_a_failover_to_a_standby_that_lags(tmp_path):
    with chaos.ReplicatedPostgreSQL() as database:
        figures = chaos.run(database, tmp_path, events=700, faults=6, seed=1)
    assert (figures["committed"], figures["faults"]["failover"]) == (700, 1)
    assert figures["commits that failovers lost"] >= 20


@pytest.mark.rabbitmq
@on_mariadb
def test_the_same_holds_when_rabbitmq_is_killed(database_url, tmp_path):
    with RabbitMQ() as rabbitmq:
        figures = chaos.run(database_url, tmp_path, events=600, faults=5, seed=2, rabbitmq=rabbitmq)
    assert (figures["committed"], figures["faults"]["kill broker"]) == (600, 1)
