import re
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from click.testing import CliRunner

import amqpg
from amqpg.cli import main
from amqpg.codec import frames
from tests.support.processes import reserved_port


def invoke(*arguments):
    return CliRunner().invoke(main, arguments)


def test_the_version_says_which_modules_are_in_use(run):
    build = "compiled" if frames.__file__.endswith(tuple(EXTENSION_SUFFIXES)) else "pure Python"
    assert run("--version")[0].startswith(f"amqpg {amqpg.__version__} ({build}) on Python 3.")


@pytest.mark.parametrize("command", sorted({*main.list_commands(None)} - {"store", "run"}))
def test_help_lists_each_command_and_gives_it_an_example(command):
    assert re.search(rf"^  {command} +[A-Z]", invoke("--help").output, re.MULTILINE)
    assert re.search(rf"^ +amqpg {command} ", invoke(command, "--help").output, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("frobnicate", "No such command"),
        ("--frobnicate", "No such option"),
        ("publish hello", "--routing-key"),
        ("publish -k q -H plain x", "NAME=VALUE"),
        ("publish -k q --whole x", "no BODY"),
        ("publish -k q -e shop --declare x", "no --exchange"),
        ("publish -k q --encoding hex", "no text encoding"),
        ("publish --records --priority 1", "only where they go"),
        ("list queues --url amqp://localhost:5673", "give --api-url"),
        ("list queues --api-url http://me:se/cret@localhost", "escaped"),
        ("set policy p . [1] --api-url http://unused.invalid", "JSON object"),
        ("consume q --count 0", "--count"),
        ("consume q --idle-timeout nan", "above 0"),
        ("move q q", "the same queue"),
        ("serve --in-memory --data-dir d", "one of the two"),
        ("serve --in-memory --memory-limit lots", "like 4096, 500MB or 2GiB"),
        ("serve --in-memory --port 70000", "0 to 65535"),
        ("serve --in-memory --user app", "AMQPG_SERVE_PASSWORD"),
        ("serve --in-memory --tls-only", "needs --tls-certificate"),
        ("serve --in-memory --status-host ::", "need --status-port"),
        ("serve --in-memory --authenticator nowhere:check", "PYTHONPATH"),
    ],
)
def test_wrong_usage_is_one_line_and_exit_code_2(arguments, complaint):
    result = invoke(*arguments.split())
    [line] = result.output.splitlines()
    assert (result.exit_code, complaint in line) == (2, True)


def test_a_bad_url_and_a_missing_broker_show_no_password(run):
    with reserved_port() as port:
        _, err = run("consume", "q", "--url", f"amqp://me:se#cret@127.0.0.1:{port}/", code=2)
        assert "cret" not in err
        _, err = run("consume", "q", "--url", f"amqp://me:secret@127.0.0.1:{port}/", code=3)
    assert (err.count("\n"), str(port) in err, "secret" in err) == (1, True, False)


def test_a_name_in_an_error_cannot_act_on_the_terminal(cli):
    _, err = cli("consume", "q\x1b[2J\x9b\u202e", code=1)
    assert r"q\x1b[2J\x9b\u202e" in err
    assert err.removesuffix("\n").isprintable()


@pytest.mark.parametrize("kind", ["memory"])
def test_several_brokers_can_be_joined_or_given_by_a_repeated_flag(run, url, filled, drain):
    queue, other = filled(), filled()
    with reserved_port() as port:
        down = f"pyamqp://app:a b@127.0.0.1:{port}//"
        run("publish", "--routing-key", queue, "a", env={"AMQP_URL": f"{down};{url}"})
        run("publish", "--routing-key", queue, "b", "--url", url, "--url", down)
        run("move", queue, other, "--url", f"{down},{url}", "--to-url", url, "--to-url", down)
    assert [delivery.body for delivery in drain(other)] == [b"a", b"b"]


def test_a_repeated_flag_takes_only_whole_urls(run):
    _, err = run("consume", "jobs", "--url", "amqp://127.0.0.1:1/", "--url", "other", code=2)
    assert "starts with amqp://" in err
