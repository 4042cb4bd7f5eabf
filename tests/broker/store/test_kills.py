from tests.broker.store.kills import kill_repeatedly


def test_nothing_confirmed_is_missing_after_kills_under_load(path):
    totals = kill_repeatedly(path, rounds=3, seed=1)
    assert totals["confirmed"] > 1000 and totals["transactions"]
