import json

import pytest

on_ours = pytest.mark.parametrize("kind", ["memory"])


def test_a_body_goes_out_persistent_with_its_properties(cli, channel, filled):
    queue = filled()
    channel.bind_queue(queue, "amq.topic", queue)
    flags = "-H a=b=c --content-type text/plain --priority 3 --expiration 600 --json"
    out, _ = cli("publish", "-e", "amq.topic", "-k", queue, *flags.split(), "é\n")
    assert json.loads(out) == {"published": 1}
    got = channel.get(queue)
    assert (got.text, got.headers, got.persistent) == ("é\n", {"a": "b=c"}, True)
    assert (got.content_type, got.priority, got.expiration) == ("text/plain", 3, "600000")


def test_lines_go_out_in_order_to_a_queue_that_is_declared(cli, name, drain):
    queue, lines = name(), [b"%d" % number for number in range(700)]
    _, err = cli("publish", "-k", queue, "--declare", stdin=b"\n".join(lines))
    assert err == "published 700 messages\n"
    assert [delivery.body for delivery in drain(queue)] == lines


@on_ours
@pytest.mark.parametrize(
    ("stdin", "flags"),
    [
        ("\ufeff é \r\n\r\nb\r\n".encode(), []),
        (" é \r\nb".encode("utf-16"), ["--encoding", "utf-16"]),
    ],
    ids=["bom", "utf-16"],
)
def test_lines_saved_on_windows_give_the_same_messages(cli, filled, drain, stdin, flags):
    queue = filled(arguments={"x-max-length": 9})
    cli("publish", "-k", queue, "--declare", *flags, stdin=stdin)
    assert [delivery.text for delivery in drain(queue)] == [" é ", "b"]


@on_ours
def test_a_line_that_is_not_text_is_named_and_whole_sends_it(cli, filled, drain):
    queue, stdin = filled(), b"a\r\n\ncaf\xe9\nz"
    _, err = cli("publish", "-k", queue, stdin=stdin, code=1)
    assert "line 3: cannot be decoded" in err
    assert "1 message published, the last from line 1" in err
    cli("publish", "-k", queue, "--whole", "--transient", stdin=stdin)
    assert [(d.body, d.persistent) for d in drain(queue)] == [(b"a", True), (stdin, False)]


@on_ours
def test_closed_streams_are_refused(cli):
    closed = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    assert "input is closed" in cli("publish", "-k", "q", before=closed, code=2)[1]
    assert "output is closed" in cli("consume", "q", before=closed, code=1)[1]


def test_a_message_that_goes_nowhere_is_a_failure(cli, name):
    assert "line 1" in cli("publish", "-k", name(), stdin=b"a\nb\n", code=1)[1]
    assert "no exchange" in cli("publish", "-e", name(), "-k", "k", "body", code=1)[1]
    out, _ = cli("publish", "-k", name(), "--allow-unroutable", "--json", "body")
    assert json.loads(out) == {"published": 1}


@on_ours
def test_a_refusal_midway_says_how_far_it_got(cli, filled):
    queue = filled(arguments={"x-max-length": 3, "x-overflow": "reject-publish"})
    _, err = cli("publish", "-k", queue, stdin=b"line\n" * 10, code=1)
    assert err.startswith("Error: line 4: ")
    assert "3 messages published, the last from line 3" in err


@on_ours
def test_a_slow_pipe_is_sent_as_it_comes_and_an_interrupt_says_how_far(
    spawn, url, filled, depth, eventually
):
    queue = filled()
    process = spawn("publish", "-k", queue, "--url", url)
    for count in (1, 2):
        process.stdin.write(b"a\n")
        process.stdin.flush()
        eventually(lambda count=count: depth(queue) == count)
    process.terminate()
    assert process.wait(60) == 130
    assert b" published, the last from line " in process.stderr.read()
