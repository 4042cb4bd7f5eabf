"""Made the .sql files beside it. Run it with amqpg 0.1.0 installed, on an empty database:

python make.py DATABASE_URL > DIALECT.sql
"""

import subprocess
import sys

import sqlalchemy as sa

from amqpg_outbox import Event, Inbox, Outbox, Refused, Relay, Sink, Undeliverable


class Fussy(Sink):
    def publish(self, envelopes):
        verdicts = {
            "order.stuck": Refused("queue is full"),
            "order.lost": Undeliverable("no queue"),
        }
        return [verdicts.get(envelope.type) for envelope in envelopes]


engine, metadata = sa.create_engine(sys.argv[1]), sa.MetaData()
outbox, inbox = Outbox(metadata), Inbox(metadata)
metadata.create_all(engine)
with engine.begin() as connection:
    outbox.add(connection, "order.sent", "gone", event_id="sent")
    outbox.add(connection, "order.lost", "dead", key="b", tenant="acme", event_id="lost")
    outbox.add(connection, "order.stuck", "first", key="a", event_id="stuck")
    outbox.add(connection, "order.paid", {"é": "😀"}, key="a", tenant="acme", event_id="behind")
Relay(outbox, engine, Fussy(), retry_delays=[60]).run_once()
with engine.begin() as connection:
    outbox.add(connection, "order.created", "no key", event_id="bare")
    inbox.claim(connection, "mail", Event("done", "order.sent", None, tenant="acme"))
    inbox.note_start(connection, "mail", Event("begun", "order.sent", None))

url = engine.url
if engine.name == "sqlite":
    dump = "\n".join(engine.raw_connection().iterdump())
else:
    command = {
        "postgresql": ["pg_dump", "--inserts", "-O", "-U", url.username, "-p"],
        "mysql": ["mariadb-dump", "--compact", "--skip-extended-insert", "-u", url.username, "-P"],
    }[engine.name]
    dump = subprocess.check_output(
        [*command, str(url.port), "-h", url.host, url.database], text=True
    )
SETTINGS = ("--", "/*", "\\", "SET ", "SELECT pg_catalog.set_config", "BEGIN", "COMMIT")
print("\n".join(line for line in dump.splitlines() if line and not line.startswith(SETTINGS)))
