"""A multiprocessing pool kills its workers as its block ends. By then they have flushed."""

import pytest

from tests.support.scripts import Script

pytestmark = pytest.mark.parametrize("kind", ["memory"])

POOL = """
    import multiprocessing
    {at_import}

    def task(number):
        {task}

    if __name__ == "__main__":
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            pool.map(task, range(20))
"""


@pytest.fixture
def run(tmp_path, proxy, queue):
    def run(task, method="fork", at_import=""):
        proxy.delay(0.01)  # so that a task ends long before its publish does
        source = POOL.format(task=task, method=method, at_import=at_import)
        with Script(tmp_path, source, mode="unpatched", url=proxy.url, queue=queue) as script:
            script.finish()
            return script.errors

    return run


@pytest.mark.parametrize(
    ("method", "at_import"),
    [
        ("fork", "channel.declare_queue(QUEUE)"),
        ("forkserver", ""),
        ("spawn", "channel.declare_queue(QUEUE)"),
    ],
)
def test_publishes_without_waiting_arrive(run, take, queue, method, at_import):
    assert run('channel.publish_nowait("", QUEUE, str(number))', method, at_import) == ""
    assert sorted(map(int, take(queue))) == list(range(20))


def test_so_do_those_without_confirms_and_of_a_worker_that_patches(run, take, queue):
    task = (
        "from gevent import monkey; monkey.patch_socket(); "
        'amqpg.Connection(URL).channel(confirm=False).publish_nowait("", QUEUE, str(number))'
    )
    assert run(task) == ""
    assert sorted(map(int, take(queue))) == list(range(20))


def test_a_process_with_its_own_run_flushes(tmp_path, proxy, take, queue):
    source = """
        import multiprocessing
        channel.declare_queue(QUEUE)

        class Child(multiprocessing.get_context("forkserver").Process):
            def run(self):
                for number in range(20):
                    channel.publish_nowait("", QUEUE, str(number))

        if __name__ == "__main__":
            Child().start()
    """
    proxy.delay(0.01)
    with Script(tmp_path, source, mode="unpatched", url=proxy.url, queue=queue) as script:
        script.finish()
    assert take(queue) == list(map(str, range(20)))


def test_acks_arrive(run, proxy, fill, take, queue, eventually):
    fill(queue, range(20))
    run("channel.get(QUEUE).ack()")
    eventually(lambda: proxy.open_connections == 0)
    assert take(queue) == []


def test_a_failure_is_logged_once(run):
    errors = run('channel.publish_nowait("", "nowhere" if number == 0 else QUEUE)')
    assert errors.count("a publish failed") == 1 and "nowhere" in errors
