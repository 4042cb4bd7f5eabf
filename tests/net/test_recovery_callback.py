"""The broker's `on_recovery` is user code, so it stays off the thread that does the I/O."""

from tests.support.scripts import Script


def test_a_client_on_the_same_io_thread_works_while_on_recovery_runs(tmp_path):
    source = f"""
        from amqpg.broker import Broker

        def publish(done, total):
            sent = channel.publish_nowait("", "", mandatory=False)
            until(lambda: sent.done)  # sleeps, and does not yield to a hub
            say("published")

        with Broker({str(tmp_path / "data")!r}, port=0) as broker:
            with amqpg.Connection(broker.url) as first:
                first.channel().declare_queue("stored")
        with Broker.in_memory(port=0) as other, amqpg.Connection(other.url) as connection:
            channel = connection.channel()
            with Broker({str(tmp_path / "data")!r}, port=0, on_recovery=publish):
                say("started")
    """
    with Script(tmp_path, source, mode="unpatched", url="amqp://unused", queue="") as script:
        assert script.finish() == ["published", "published", "started"]
