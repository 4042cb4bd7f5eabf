import pytest

from tests.outbox import chaos
from tests.support.rabbitmq import RabbitMQ

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize(
    "dialect", ["sqlite", pytest.param("postgresql", marks=pytest.mark.interop)]
)
def test_every_committed_event_takes_effect_once_through_crashes(database_url, tmp_path):
    figures = chaos.run(database_url, tmp_path, events=600, faults=5, seed=1)
    assert figures["kills"] == {"relay": 2, "subscriber": 2, "broker": 1}
    assert figures["rolled back"] > 0


@pytest.mark.interop
@pytest.mark.parametrize("dialect", ["mariadb"])
def test_the_same_holds_when_rabbitmq_is_killed(database_url, tmp_path):
    with RabbitMQ() as rabbitmq:
        figures = chaos.run(database_url, tmp_path, events=600, faults=5, seed=2, rabbitmq=rabbitmq)
    assert figures["kills"]["broker"] == 1
