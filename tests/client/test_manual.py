import re
from pathlib import Path

import amqpg
from amqpg.broker import Broker

PAGE = (Path(__file__).parents[2] / "docs" / "client.md").read_text(encoding="utf-8")


def test_the_pages_code_runs(capsys):
    source = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE))
    with Broker.in_memory(port=0) as broker:
        exec(source.replace("amqp://guest:guest@localhost/", broker.url), {})
    assert capsys.readouterr().out == "{'id': 7}\n101 True None\n{'cents': 250}\n"


def test_the_page_names_every_public_call():
    for kind in (amqpg.Connection, amqpg.Channel, amqpg.Consumer, amqpg.Confirmation):
        assert [name for name in dir(kind) if name[0] != "_" and name not in PAGE] == []
