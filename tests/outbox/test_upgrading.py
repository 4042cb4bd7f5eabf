"""Tables that 0.1.0 made and filled, from released/."""

from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from click.testing import CliRunner

from amqpg_outbox import DeadTable, SetupError
from amqpg_outbox.cli import main
from amqpg_outbox.db import upgrades
from amqpg_outbox.db.tables import define_table
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.outbox.shop import Shop
from tests.support.processes import reserved_port


@pytest.fixture
def shop(engine, dialect):
    dump = (Path(__file__).parent / "released" / f"{dialect}.sql").read_text(encoding="utf-8")
    shop = Shop(engine)
    with engine.begin() as connection:
        for statement in dump.split(";\n")[:-1]:
            connection.exec_driver_sql(statement)
        shop.effects_table.create(connection)
    return shop


def command(shop, *arguments):
    url = shop.engine.url.render_as_string(hide_password=False)
    return CliRunner().invoke(main, [*arguments, "--database-url", url], catch_exceptions=False)


def by_command(shop):
    assert "outbox_destination" in command(shop, "create-tables").output


def by_alembic(shop):
    with shop.engine.begin() as connection:
        context = MigrationContext.configure(connection)
        changes = produce_migrations(context, shop.metadata).upgrade_ops
        script = render_python_code(changes, migration_context=context)
        exec(f"if True:\n    {script}", {"op": Operations(context), "sa": sa, **vars(sa.dialects)})


@on_our_broker
@pytest.mark.parametrize("upgrade", [by_command, by_alembic])
def test_released_tables_go_on_working_whole(shop, sink, bus, upgrade):
    shop.add("added before the upgrade", key="a")
    with pytest.raises(
        SetupError, match=r"no table outbox_destination.*amqpg-outbox create-tables"
    ):
        shop.relay(sink).run_once()
    upgrade(shop)
    with shop.engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), shop.metadata) == []
        connection.execute(shop.outbox.tables.events.update().values(retry_ms=None))
    assert "nothing" in command(shop, "create-tables").output

    [stuck] = shop.status().stuck
    assert (stuck.id, stuck.attempts, stuck.error) == ("stuck", 1, "Refused: queue is full")
    assert DeadTable(shop.outbox, shop.engine).replay() == 1
    assert shop.relay(sink).run_once() == 5
    sent = [(e.key, e.tenant, e.body.decode()) for wave in sink.waves for e in wave]
    assert sorted(sent, key=lambda event: event[0] or "") == [
        (None, None, '"no key"'),
        ("a", None, '"first"'),
        ("a", "acme", '{"é":"😀"}'),
        ("a", None, '"added before the upgrade"'),
        ("b", "acme", '"dead"'),
    ]

    subscriber = shop.subscriber(bus, name="mail")
    subscriber.declare()
    bus.send("done", headers={"tenant-id": "acme"})
    bus.send("begun")
    subscriber.drain()
    assert shop.effects() == ["begun"]


@on_sqlite
def test_a_relay_names_a_missing_upgrade_once_and_works_after_it(shop, sink, caplog, eventually):
    with reserved_port() as port:
        refused = command(shop, "relay", "--exchange", "e", "--url", f"amqp://127.0.0.1:{port}")
    assert (refused.exit_code, refused.output.count("\n")) == (1, 1)
    assert "amqpg-outbox create-tables" in refused.output
    with shop.relay(sink) as relay:
        first = eventually(lambda: relay.last_error)
        eventually(lambda: relay.last_error is not first)
        by_command(shop)
        eventually(lambda: "no key" in sink.confirmed)
    assert caplog.text.count("amqpg-outbox create-tables") == 1


def test_columns_and_indexes_are_added_and_a_foreign_table_is_refused(engine):
    def table(*parts):
        return define_table(sa.MetaData(), "order", ["id"], sa.Column("id", sa.Integer), *parts)

    old = table()
    new = table(
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("tries", sa.Integer, nullable=False, server_default="0"),
        sa.Index("ix_due", "due_ms"),
    )
    with engine.begin() as connection:
        old.create(connection)
        connection.execute(old.insert(), {"id": 1})
        with pytest.raises(SetupError, match=r"no column order\.due_ms"):
            upgrades.check(connection, [new])
        assert upgrades.upgrade(connection, [new]) == ["order.due_ms", "order.tries", "ix_due"]
        assert upgrades.upgrade(connection, [new]) == []
        assert connection.execute(new.select()).all() == [(1, None, 0)]
        with pytest.raises(SetupError, match="not amqpg's, since it has no column lane"):
            upgrades.upgrade(connection, [table(sa.Column("lane", sa.Integer, nullable=False))])
