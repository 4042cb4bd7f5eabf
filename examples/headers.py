"""Route on headers, for when a message has several traits and no one of them comes first."""

from gevent import monkey

monkey.patch_all()

from scratch_broker import scratch_broker

import amqpg

EXCHANGE = "examples.documents"
RULES = {
    "printer": {"x-match": "all", "format": "pdf", "signed": True},
    "archive": {"x-match": "any", "format": "pdf", "signed": True},
}
DOCUMENTS = {
    "contract": {"format": "pdf", "signed": True},
    "draft": {"format": "pdf", "signed": False},
    "memo": {"format": "txt", "signed": True},
    "note": {"format": "txt"},
}


def main(url):
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_exchange(EXCHANGE, "headers")
        queues = {reader: channel.declare_queue() for reader in RULES}
        for reader, rule in RULES.items():
            channel.bind_queue(queues[reader], EXCHANGE, arguments=rule)

        for document, headers in DOCUMENTS.items():
            try:
                channel.publish(EXCHANGE, "", document, headers=headers)
            except amqpg.Unroutable:
                print(f"No rule matches the {document}")

        for reader, queue in queues.items():
            while delivery := channel.get(queue):
                print(f"The {reader} got the {delivery.text}")
                delivery.ack()


if __name__ == "__main__":
    with scratch_broker(exchanges=[EXCHANGE]) as url:
        main(url)
