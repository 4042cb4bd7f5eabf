"""A patched handler that does not yield, as a C driver does not, stops the heartbeats."""

import pytest

from tests.support.scripts import Script


@pytest.mark.interop  # slow
def test_its_message_and_the_neighbours_do_not_repeat_for_ever(
    tmp_path, url, channel, queue, name, fill, ready
):
    fill(queue, ["slow", *range(20)])
    other = channel.declare_queue(name()).name
    # The handler also holds up the restoring of the second consumer, for longer than `timeout`.
    source = f"""
        runs = []

        def handle(delivery):
            if delivery.text == "slow":
                monkey.get_original("time", "sleep")(4)
            runs.append(delivery.text)

        channel.declare_queue(QUEUE)
        channel.consume(QUEUE, handle, timeout=30)
        channel.consume({other!r}, print, timeout=30)
        until(lambda: runs.count("slow") >= 2 and connection.is_ready)
        connection.close(timeout=30)
        say(runs.count("slow"), len(set(runs)))
    """
    options = {"heartbeat": 1, "timeout": 2, "connect_timeout": 2}
    with Script(tmp_path, source, mode="patched", url=url, queue=queue, **options) as script:
        assert script.finish() == ["2 21"]
        assert script.errors.count("from 1 s to 4 s") == 1 and "no answer" not in script.errors
    assert ready(queue) == 0
