from types import SimpleNamespace

import pytest

from tests.benchmarks import stalls
from tests.broker.soak.account import Account
from tests.broker.soak.plan import Group, PlannedQueue
from tests.broker.soak.run import soak

#: The benchmarks hold the 50 ms. Tests share their machine, which also slows a running process.
LONGEST_WAIT = 0.2


@pytest.mark.interop
@pytest.mark.timeout(400)
def test_a_short_soak(tmp_path):
    outcome = soak(tmp_path, seconds=12, seed=1)
    assert list(outcome.shortfalls(LONGEST_WAIT)) == []
    assert outcome.kills >= 2 and outcome.confirmed > 1000


@pytest.mark.interop
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", stalls.CASES)
def test_no_clients_work_stalls_another(name):
    waits = stalls.waits_beside(stalls.CASES[name][1], lambda count: count // 4)
    assert max(waits) < LONGEST_WAIT


def test_the_account_notices_each_broken_promise():
    def delivery(body, redelivered=False):
        return SimpleNamespace(body=body, method=SimpleNamespace(redelivered=redelivered))

    queue = PlannedQueue("jobs", "plain")
    account = Account(0, Group("shop", "direct", [queue], [60]))
    account.life = 1
    (kept, body), (transient, _) = account.new_message(60, True), account.new_message(60, False)
    account.note_confirm(kept)
    account.note_confirm(transient)
    assert account.debts() == {"jobs": [kept, transient]}
    account.note_kill()
    assert account.debts() == {"jobs": [kept]}
    with pytest.raises(AssertionError, match="damaged"):
        account.note_delivery(queue, delivery(body[:-1]), False)
    account.note_delivery(queue, delivery(body), False)
    with pytest.raises(AssertionError, match="unmarked"):
        account.note_delivery(queue, delivery(body), False)
    account.note_ack(queue, kept)
    assert account.debts() == {}
    with pytest.raises(AssertionError, match="after its ack"):
        account.note_delivery(queue, delivery(body, redelivered=True), False)
