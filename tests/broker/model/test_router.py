"""What the cache of routes keeps. Where messages go is tested in `behaviour`."""

import pytest

from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.router import Router
from amqpg.broker.model.storage import ExchangeSpec

ROOM = 4096


def address(exchange, key):
    return bytes([len(exchange), *exchange.encode(), len(key), *key.encode()])


@pytest.fixture
def exchanges():
    return {name: Exchange(ExchangeSpec("/", name, "topic")) for name in ("", "x", "xx", "y")}


def is_cached(router, key):
    return router.route(address("x", key)) is router.route(address("x", key))


def test_keys_that_never_repeat_do_not_drive_out_one_that_does(exchanges):
    router = Router(exchanges, {})
    route = router.route(address("x", "often"))
    for n in range(3 * ROOM):
        assert router.route(address("x", f"order.{n}")).key == f"order.{n}"
    assert router.route(address("x", "often")) is route
    assert not is_cached(router, "one too many")


def test_a_full_cache_comes_to_hold_the_keys_that_are_used_now(exchanges):
    router = Router(exchanges, {})
    for n in range(ROOM):
        router.route(address("x", f"order.{n}"))
    new = address("x", "new")
    for _ in range(32 * ROOM):
        router.route(new)
    assert is_cached(router, "new")


def test_each_address_finds_its_own_exchange(exchanges):
    router = Router(exchanges, {})
    for n, name in enumerate(["x", "xx", "x", "", "y", "missing", "missing", "y", "x"]):
        route = router.route(address(name, str(n)))
        assert (route and route.exchange) is exchanges.get(name)
    del exchanges["x"]
    router.forget_routes()
    assert router.route(address("x", "key")) is None
