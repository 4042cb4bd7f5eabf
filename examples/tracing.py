"""One OpenTelemetry trace, from a request through the broker to its worker.

Needs `pip install opentelemetry-sdk`. Setting a provider is all it takes.
"""

from gevent import monkey

monkey.patch_all()

from gevent.queue import Queue
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from scratch_broker import scratch_broker

import amqpg

QUEUE = "examples.invoices"

exporter = InMemorySpanExporter()  # In a service: an OTLP exporter in a BatchSpanProcessor.
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")


def main(url):
    rendered = Queue()

    def render(delivery):
        with tracer.start_as_current_span("render the invoice"):
            rendered.put(delivery.json())

    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue(QUEUE)
        channel.consume(QUEUE, render)
        with tracer.start_as_current_span("POST /orders"):
            channel.publish("", QUEUE, json={"order": 7})
        rendered.get(timeout=30)
    print_tree(exporter.get_finished_spans())


def print_tree(spans, parent_id=None, depth=0):
    for span in spans:
        if (span.parent and span.parent.span_id) == parent_id:
            print(f"{span.context.trace_id:032x} {'  ' * depth}{span.name}")
            print_tree(spans, span.context.span_id, depth + 1)


if __name__ == "__main__":
    with scratch_broker(queues=[QUEUE]) as url:
        main(url)
