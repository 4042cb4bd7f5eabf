"""Creates the tables from their one definition, or adopts those that are there.

A release that adds to them needs a further migration, which runs `upgrade` again.
"""

from __future__ import annotations

from typing import Any

from django.db import migrations, models

from amqpg_outbox.db import upgrades
from amqpg_outbox.django import conf
from amqpg_outbox.django.borrowing import joined
from amqpg_outbox.django.engines import is_supported


def upgrade(apps: object, editor: Any) -> None:
    if is_supported(editor.connection):
        with joined(editor.connection.alias) as connection:
            upgrades.upgrade(connection, conf.current().tables)


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.RunPython(upgrade, migrations.RunPython.noop, atomic=False),
        migrations.CreateModel(
            "DeadEvent",
            [("id", models.BigAutoField(primary_key=True, serialize=False))],
            options={
                "managed": False,
                "default_permissions": ("view", "change", "delete"),
                "verbose_name_plural": "dead events and held keys",
            },
        ),
    )
