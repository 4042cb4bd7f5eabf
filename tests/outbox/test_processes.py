"""What only a process of its own can show: patching, drivers, crashes, forks and telemetry."""

import json
import signal
import subprocess
import sys

import pytest
from opentelemetry import trace

from tests.outbox.conftest import on_our_broker, on_servers, on_sqlite
from tests.support.scripts import Script


@on_our_broker
def test_an_unpatched_program_relays_and_subscribes_on_threads(shop, script, eventually):
    source = """
        def handler(session, event):
            record(session, event)
            time.sleep(0.002)
            assert event.attempt > 1 or event.payload % 10

        subscriber = subscribe(handler, retry_delays=[0.01])
        signal.signal(signal.SIGTERM, lambda *_: subscriber.request_stop())
        def write(start):
            for number in range(start, start + 10):
                add(number, key=str(start))
        with relay:
            for start in (0, 10, 20):
                threading.Thread(target=write, args=[start]).start()
            subscriber.run()
        assert "gevent.monkey" not in sys.modules or not sys.modules["gevent.monkey"].saved
    """
    with script(source, "unpatched") as program:
        eventually(lambda: len(shop.effects()) >= 30 and not shop.pending(), 60)
        program.process.send_signal(signal.SIGTERM)
        program.finish(tracebacks=True)
    assert sorted(map(int, shop.effects())) == list(range(30))
    assert shop.status().relays == []


@pytest.mark.parametrize(
    ("dialect", "kind", "mode"),
    [
        ("sqlite", "memory", "patched"),
        pytest.param("postgresql", "rabbitmq", "patched", marks=pytest.mark.interop),
        pytest.param("mariadb", "memory", "unpatched", marks=pytest.mark.interop),
    ],
)
def test_a_message_that_kills_the_process_is_parked_and_its_neighbours_are_not(
    shop, bus, script, mode, eventually
):
    source = """
        def handler(session, event):
            record(session, event)
            # The neighbours are slower, so they are in mid-handler whenever they run beside it.
            time.sleep(0.05 if event.payload == "poison" else 0.1)
            if event.payload == "poison":
                os.kill(os.getpid(), signal.SIGKILL)

        subscribe(handler, max_crashes=3, lease=1).run()
    """
    for payload in ("a", "b", "poison", "c", "d"):
        bus.send(payload)
    for _ in range(3):
        with script(source, mode) as program:
            assert program.process.wait(60) == -signal.SIGKILL
    with script(source, mode):
        eventually(lambda: len(shop.effects()) == 4 and bus.depth(bus.dead), 60)
        eventually(lambda: shop.count(shop.inbox.tables.started) == 0)
    [parked] = bus.take(bus.dead)
    assert (parked.json(), sorted(shop.effects())) == ("poison", ["a", "b", "c", "d"])
    assert "the process died 3 times" in parked.headers["x-error"]


@on_our_broker
@on_servers
def test_a_forked_child_leaves_its_parents_lease_and_transaction_alone(shop, script):
    source = """
        import gc
        attempts, release = [], threading.Event()

        def handler(session, event):
            record(session, event)
            attempts.append(event.attempt)
            release.wait()

        def relays():
            with engine.connect() as look:
                return look.scalars(sa.select(outbox.tables.relays.c.id)).all()

        with subscribe(handler, retry_delays=[0.01]), relay:
            add(1)
            until(lambda: attempts)
            before = relays()
            if not (child := os.fork()):
                time.sleep(0.05)  # gives the inherited greenlets their turn
                gc.collect()
                os._exit(0 if relay.stop(0) else 1)
            assert os.waitpid(child, 0)[1] == 0
            assert relays() == before
            release.set()
            add(2)
            until(lambda: len(attempts) >= 2)
        say(attempts)
    """
    with script(source) as program:
        assert program.finish() == ["[1, 1]"]
    assert sorted(shop.effects()) == ["1", "2"]


def test_without_sqlalchemy_the_import_names_the_extra():
    source = "import sys; sys.modules['sqlalchemy'] = None; import amqpg_outbox"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stderr.endswith("install amqpg with its extra [outbox]\n")


def test_a_driver_that_would_block_the_hub_is_refused_with_the_mend(tmp_path):
    source = """
        import psycopg, pymysql, sqlalchemy as sa
        from gevent import monkey
        from amqpg_outbox import *

        def verdict(url, **options):
            engine = sa.create_engine(url, creator=lambda: 1 / 0, **options)
            try:
                Relay(Outbox(sa.MetaData()), engine, AmqpSink(connection, "x")).run_once()
            except SetupError as error:
                say(error)
            except amqpg.Closed:  # it got as far as the broker
                say("fine")

        connection.close()
        verdict("postgresql+psycopg2://")
        monkey.patch_all()
        verdict("postgresql+psycopg://")
        verdict("postgresql+psycopg2://")
        verdict("mysql+mysqldb://", module=pymysql)
        import psycogreen.gevent; psycogreen.gevent.patch_psycopg()
        verdict("postgresql+psycopg2://")
        verdict("mysql+pymysql://")
    """
    with Script(tmp_path, source, mode="unpatched", url="amqp://127.0.0.1", queue="") as program:
        unpatched, early, psycopg2, mysqlclient, *mended = program.finish()
    assert [unpatched, *mended] == ["fine"] * 3
    assert "patch_all() before psycopg is imported" in early
    assert "psycogreen.gevent.patch_psycopg()" in psycopg2
    assert "mysql+pymysql://" in mysqlclient


@on_our_broker
@on_sqlite
def test_one_trace_runs_from_the_request_through_the_relay_to_each_attempt(script):
    source = """
        import json
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        tracer = trace.get_tracer("app")

        def handler(session, event):
            with tracer.start_as_current_span(f"handler {event.attempt}"):
                pass
            assert event.attempt == 2

        with subscribe(handler, retry_delays=[0.01]), relay:
            with tracer.start_as_current_span("request"):
                add(1)
            until(lambda: any(s.name == "handler 2" for s in exporter.get_finished_spans()))
        spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
        def path(span):
            name = span.name.split()[0] + ("" if span.status.is_ok else "!")
            return (path(spans[span.parent.span_id]) + " > " if span.parent else "") + name
        say(json.dumps(sorted(map(path, spans.values()))))
    """
    with script(source) as program:
        paths = json.loads(program.finish(tracebacks=True)[0])
    assert paths == [
        "request",
        "request > relay",
        "request > relay > process",
        "request > relay > process > handler",
        "request > relay > process!",
        "request > relay > process! > handler",
        "request > relay > process! > publish",
        "request > relay > publish",
    ]


@on_our_broker
@on_sqlite
def test_a_relay_without_a_provider_passes_the_trace_on(shop, bus):
    context = trace.SpanContext(0xABC, 0xDEF, is_remote=False, trace_flags=trace.TraceFlags(1))
    bus.bind()
    with trace.use_span(trace.NonRecordingSpan(context)):
        shop.add(1)
    shop.relay(bus.sink()).run_once()
    assert bus.take()[0].headers == {"traceparent": f"00-{0xABC:032x}-{0xDEF:016x}-01"}


@on_our_broker
@on_sqlite
def test_metrics_count_what_the_relay_and_the_subscriber_did(script):
    source = """
        import json
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        reader = export.InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))

        def read():
            return {
                f"{metric.name} {label(point.attributes)}".strip(): point.value
                for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
                if scope.scope.name == "amqpg_outbox"
                for metric in scope.metrics
                for point in metric.data.data_points
            }

        label = lambda attributes: attributes.get("reason") or attributes.get("result", "")
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        channel.bind_queue(channel.declare_queue(arguments=full), EXCHANGE, "full")
        for payload in (1, 1, 0):
            add(payload, event_id=str(payload))
        add(2, type="full")
        add(3, type="nowhere")
        relay.run_once()
        with subscribe(lambda _, event: 1 / event.payload, retry_delays=[0.01]), relay:
            until(lambda: "amqpg.subscriber.events parked" in read())
            say(json.dumps(read()))
    """
    with script(source) as program:
        values = json.loads(program.finish(tracebacks=True)[0])
    assert 0 < values.pop("amqpg.outbox.oldest_age") < 100
    assert values == {
        "amqpg.outbox.delivered": 3,
        "amqpg.outbox.failed refused": 1,
        "amqpg.outbox.failed undeliverable": 1,
        "amqpg.outbox.pending": 1,
        **{f"amqpg.subscriber.events {r}": 1 for r in ("done", "duplicate", "retried", "parked")},
    }
