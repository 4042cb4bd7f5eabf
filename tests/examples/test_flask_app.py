import json
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.processes import is_listening, reserved_port

GUNICORN = "-m gunicorn -k gevent -w 2 -c python:amqpg.gunicorn --no-control-socket flask_app:app"


@pytest.mark.parametrize("kind", ["memory"])
def test_an_order_taken_while_the_broker_is_down_gets_its_receipt_later(
    checkout, proxy, tmp_path, monkeypatch, eventually
):
    def ask(path, form=None):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", form) as reply:
            return json.load(reply)

    monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/orders.db")
    checkout.run("-m", "flask", "--app", "flask_app", "set-up", url=proxy.url)
    proxy.refuse()
    with reserved_port() as port:
        checkout.start(*GUNICORN.split(), "--bind", f"127.0.0.1:{port}", url=proxy.url)
        eventually(lambda: is_listening(port), 60)

    with pytest.raises(HTTPError, match="400"):
        ask("/orders", b"item=")
    assert ask("/orders", b"item=book") == {"id": 1}
    eventually(lambda: proxy.refused)
    assert ask("/orders/1") == {"item": "book", "receipts": 0}
    proxy.restore()
    eventually(lambda: ask("/orders/1")["receipts"] == 1, 60)
