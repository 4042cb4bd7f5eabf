"""The manual's recipe for Flask-SQLAlchemy, run as it is written there."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from amqpg_outbox import SetupError, Subscriber
from tests.outbox.conftest import on_our_broker, on_sqlite

MANUAL = Path(__file__).parents[2] / "docs" / "outbox-flask.md"

pytestmark = on_our_broker


@pytest.fixture
def recipe(database_url, url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", database_url)
    monkeypatch.setenv("AMQP_URL", url)
    names = {"__name__": __name__}
    for source in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(source, names)
    recipe = SimpleNamespace(**names)
    with recipe.app.app_context():
        recipe.db.create_all()
    yield recipe
    recipe.connection.close()
    with recipe.app.app_context():
        recipe.db.engine.dispose()


def invoices(recipe):
    with recipe.app.app_context():
        return recipe.db.session.query(recipe.Invoice).count()


def subscriber_for(recipe, handler, **options):
    recipe.subscriber.declare()
    options = {"context": recipe.app.app_context, "session_factory": recipe.db.session} | options
    return Subscriber(
        *(recipe.inbox, lambda: recipe.db.engine, recipe.connection, handler),
        **{"queue": "shop.invoices", "retry_delays": [], **options},
    )


def test_the_manuals_own_test_passes(recipe):
    recipe.test_an_order_is_invoiced()
    assert invoices(recipe) == 1


def test_requests_are_invoiced_in_the_background(recipe, eventually):
    with recipe.subscriber, recipe.relay:
        for _ in range(20):
            assert recipe.app.test_client().post("/orders").status_code == 201
        eventually(lambda: invoices(recipe) == 20)


def test_db_session_is_the_transaction_that_holds_the_dedup_row(recipe):
    db, seen = recipe.db, []

    def handler(session, event):
        seen.append(db.session() is session)
        db.session.add(recipe.Invoice(order_id=1))
        db.session.flush()
        {"commit": db.session.commit, "remove": db.session.remove, "fine": int}[event.payload]()

    subscriber = subscriber_for(recipe, handler)
    channel = recipe.connection.channel()
    for payload in ("commit", "remove", "fine", "fine"):
        channel.publish("", "shop.invoices", json=payload, message_id=payload)
    assert subscriber.drain() == 4
    assert (seen, invoices(recipe)) == ([True] * 3, 1)
    assert channel.declare_queue("shop.invoices.dead", passive=True).message_count == 2


@on_sqlite
def test_forgetting_the_session_factory_is_refused(recipe):
    with pytest.raises(SetupError, match=r"session_factory=db\.session"):
        subscriber_for(recipe, recipe.invoice, session_factory=None)
