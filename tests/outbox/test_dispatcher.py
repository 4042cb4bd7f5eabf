"""The dispatcher lets a reader that is behind go first, but never for long."""

import types

import pytest

import amqpg
from amqpg_outbox.subscriber import dispatcher


class Claims:
    """Keys are always due, and others always get them."""

    def __init__(self):
        self.exchanges = self.renewals = 0
        self.filings = []

    def is_renewal_due(self):
        return True

    is_any_due = is_renewal_due

    def renew(self, in_hand):
        self.renewals += 1

    def expect(self, since):
        self.filings.append(since)

    def exchange(self, *wanted):
        self.exchanges += 1
        return []


class Bench:
    def __init__(self, monkeypatch):
        self.now, self.claims = 100.0, Claims()
        monkeypatch.setattr(dispatcher, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        self.dispatcher = dispatcher.Dispatcher("a", self.claims, None, concurrency=2, prefetch=8)

    def claims_after(self, seconds, *, is_behind=None):
        """Whether it claims then, having heard from the reader if `is_behind` is given."""
        self.now += seconds
        before = self.claims.exchanges
        if is_behind is not None:
            self.dispatcher.on_filed(self.now, is_behind)
        self.dispatcher._step(amqpg.Signal())
        return self.claims.exchanges > before


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def test_a_reader_that_stays_behind_stops_neither_claims_nor_the_lease(bench):
    claimed = [bench.claims_after(1 / 16, is_behind=True) for _ in range(9)]
    assert claimed == [True, False, False, False] * 2 + [True]
    assert (bench.claims.renewals, len(bench.claims.filings)) == (9, 9)


def test_it_claims_at_once_when_the_reader_has_caught_up(bench):
    claimed = [bench.claims_after(0.001, is_behind=each) for each in (True, True, False)]
    assert claimed == [True, False, True]


def test_it_goes_on_if_the_reader_says_no_more(bench):
    assert [bench.claims_after(0.001, is_behind=True) for _ in range(2)] == [True, False]
    assert [bench.claims_after(0.2) for _ in range(3)] == [False, True, True]
