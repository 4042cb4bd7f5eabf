import pytest

from tests.support.management import escaped

NOT_FOUND = (404, "Object Not Found", "Not Found")
ODD_NAMES = ["a/b", "a%2Fb", "a b+c", "ünï/کد", "?#&=;", "<b>\"'\\", "a~b", "x" * 255]


def part(row, expected):
    return {key: row.get(key) for key in expected}


def test_a_queue_is_created_once_shown_and_deleted(api, amqp):
    body = {"durable": True, "arguments": {"x-max-length": 5}}
    assert [api.put("queues/{v}/jobs", body) for _ in range(2)] == [201, 204]
    amqp().queue_declare("jobs", durable=True, arguments={"x-max-length": 5})
    expected = {"name": "jobs", "vhost": api.vhost, "type": "classic", "durable": True}
    expected |= {"auto_delete": False, "exclusive": False}
    shown = api.get("queues/{v}/jobs")
    assert part(shown, expected) == expected
    assert shown["arguments"]["x-max-length"] == 5
    assert shown["node"] == api.get("overview")["node"]
    assert api.delete("queues/{v}/jobs") == 204
    assert api.request("GET", "queues/{v}/jobs").error == NOT_FOUND


def test_an_exchange_is_created_once_shown_and_deleted(api):
    body = {"type": "topic", "durable": "true", "auto_delete": "false", "internal": True}
    assert [api.put("exchanges/{v}/shop", body) for _ in range(2)] == [201, 204]
    expected = {"name": "shop", "vhost": api.vhost, "type": "topic", "durable": True}
    expected |= {"auto_delete": False, "internal": True, "arguments": {}}
    assert part(api.get("exchanges/{v}/shop"), expected) == expected
    assert api.get("exchanges/{v}/amq.default")["name"] == ""
    assert {"", "amq.topic", "shop"} <= {row["name"] for row in api.get("exchanges/{v}")}
    assert api.delete("exchanges/{v}/shop") == 204
    assert api.request("GET", "exchanges/{v}/shop").error == NOT_FOUND


def test_any_character_may_stand_in_a_name(api):
    for name in ODD_NAMES:
        at = escaped(name)
        assert api.declare(name) == api.put(f"exchanges/{{v}}/{at}", {"type": "direct"}) == 201
        between = f"bindings/{{v}}/e/{at}/q/{at}"
        api.post(between, {"routing_key": name})
        assert api.publish(name, name, exchange=name)
        assert api.payloads(name) == [name]
        [binding] = api.get(between)
        assert [binding[end] for end in ("source", "destination", "routing_key")] == [name] * 3
        assert api.delete(f"{between}/{escaped(binding['properties_key'])}") == 204
        assert api.get(between) == []
    assert sorted(row["name"] for row in api.get("queues/{v}")) == sorted(ODD_NAMES)


@pytest.mark.parametrize("kind", ["memory"])
def test_a_name_that_is_not_utf8_can_be_listed_and_deleted(api):
    api.declare("caf\udce9")
    assert [row["name"] for row in api.get("queues/{v}")] == ["caf\udce9"]
    assert api.delete("queues/{v}/caf%E9") == 204
    assert "256 bytes" in api.request("PUT", "queues/{v}/" + "x" * 256).json["reason"]


def test_what_is_missing_is_a_404(api):
    for method, path in [
        ("GET", "no-such-path"),
        ("GET", "queues/nowhere"),
        ("GET", "exchanges/nowhere"),
        ("GET", "bindings/nowhere"),
        ("DELETE", "queues/{v}/none"),
        ("DELETE", "queues/{v}/none/contents"),
        ("DELETE", "exchanges/{v}/none"),
        ("GET", "bindings/{v}/e/amq.topic/q/none/key"),
        ("DELETE", "bindings/{v}/e/amq.topic/q/none/key"),
    ]:
        assert api.request(method, path).error == NOT_FOUND, path
    for path in ("queues/nowhere/jobs", "exchanges/nowhere/shop"):
        answer = api.request("PUT", path, {"type": "direct"})
        assert answer.error == (404, "not_found", "vhost_not_found")
    answer = api.request("POST", "bindings/{v}/e/amq.topic/q/none", {})
    assert answer.error == (404, "not_found", f"no queue 'none' in vhost '{api.vhost}'")


def test_a_wrong_method_is_told_the_right_ones(api):
    answer = api.request("POST", "queues/{v}/jobs", {})
    assert answer.status == 405
    assert {"GET", "PUT", "DELETE"} <= set(answer.headers["Allow"].split(", "))


def test_refusals_have_the_words_that_amqp_has(api):
    api.declare("jobs")
    api.put("exchanges/{v}/shop", {"type": "direct"})
    api.post("bindings/{v}/e/shop/q/jobs", {})
    api.publish("jobs")
    here = f"in vhost '{api.vhost}'"
    ttl = {"durable": True, "arguments": {"x-message-ttl": "soon"}}
    for method, path, body, reason in [
        ("PUT", "exchanges/{v}/shop", {"type": "topic"}, "inequivalent arg 'type' for exchange"),
        ("PUT", "exchanges/{v}/new", {"type": "x-odd"}, "unknown exchange type 'x-odd'"),
        ("PUT", "queues/{v}/new", ttl, f"invalid arg 'x-message-ttl' for queue 'new' {here}"),
        ("PUT", "queues/{v}/new", {"arguments": {"a": None}}, "null_not_allowed"),
        ("DELETE", "queues/{v}/jobs?if-empty=true", None, f"queue 'jobs' {here} not empty"),
        ("DELETE", "exchanges/{v}/shop?if-unused=true", None, f"exchange 'shop' {here} in use"),
    ]:
        status, error, text = api.request(method, path, body).error
        assert (status, error, text[: len(reason)]) == (400, "bad_request", reason)
    for method, path in [
        ("PUT", "queues/{v}/amq.mine"),
        ("DELETE", "exchanges/{v}/amq.direct"),
        ("POST", "bindings/{v}/e/amq.default/q/jobs"),
    ]:
        assert api.request(method, path, {}).error == (401, "not_authorised", "Access refused.")
    assert api.payloads("jobs") == ["hello"]


def test_bad_json_changes_nothing(api):
    for body in (b"{", b"[1]", b'{"durable": true', b"\xff"):
        status, error, reason = api.request("PUT", "queues/{v}/jobs", body).error
        assert (status, error, reason[:8]) == (400, "bad_request", "not_json")
    assert api.request("PUT", "queues/{v}/jobs", {"durable": "yes"}).status == 400
    assert api.get("queues/{v}") == []


def test_an_exclusive_queue_is_shown_and_stays_its_owners(api, amqp, eventually):
    amqp().queue_declare("mine", exclusive=True)
    [connection] = eventually(lambda: api.get("vhosts/{v}/connections"))
    owner = eventually(lambda: api.get("queues/{v}/mine").get("owner_pid_details"))
    assert owner["name"] == connection["name"]
    get = {"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"}
    for method, path in [("DELETE", ""), ("DELETE", "/contents"), ("POST", "/get")]:
        status, _, reason = api.request(method, "queues/{v}/mine" + path, get).error
        assert status == 400 and "cannot obtain exclusive access" in reason


def test_bindings_between_two_ends_are_told_apart(api):
    api.declare("jobs")
    between = "bindings/{v}/e/amq.topic/q/jobs"
    bodies = [{}, {"routing_key": "a.#"}, {"routing_key": "a.#", "arguments": {"n": 1}}]
    answers = [api.request("POST", between, body) for body in bodies]
    assert [answer.status for answer in answers] == [201] * 3
    places = [answer.headers["Location"] for answer in answers]
    assert places[:2] == ["jobs/~", "jobs/a.%2523"]
    assert api.get(f"bindings/{{v}}/e/amq.topic/q/{places[2]}")["arguments"] == {"n": 1}
    assert api.delete(f"bindings/{{v}}/e/amq.topic/q/{places[2]}") == 204

    common = {"vhost": api.vhost, "destination": "jobs", "destination_type": "queue"}
    common["arguments"] = {}
    expected = [
        {"source": "", "routing_key": "jobs", "properties_key": "jobs", **common},
        {"source": "amq.topic", "routing_key": "", "properties_key": "~", **common},
        {"source": "amq.topic", "routing_key": "a.#", "properties_key": "a.%23", **common},
    ]
    assert api.get("queues/{v}/jobs/bindings") == api.get("bindings/{v}") == expected
    assert api.get("exchanges/{v}/amq.topic/bindings/source") == api.get(between) == expected[1:]
    assert api.get("exchanges/{v}/amq.default/bindings/source") == expected[:1]
    assert [row for row in api.get("bindings") if row["vhost"] == api.vhost] == expected


def test_exchanges_are_bound_to_exchanges(api):
    api.declare("jobs")
    api.post("bindings/{v}/e/amq.fanout/q/jobs", {})
    api.post("bindings/{v}/e/amq.direct/e/amq.fanout", {"routing_key": "k"})
    [binding] = api.get("exchanges/{v}/amq.fanout/bindings/destination")
    assert (binding["source"], binding["destination_type"]) == ("amq.direct", "exchange")
    assert api.publish("k", exchange="amq.direct")
    api.delete("bindings/{v}/e/amq.direct/e/amq.fanout/k")
    assert not api.publish("k", exchange="amq.direct")


def test_a_purge_empties_the_queue(api):
    api.declare("jobs")
    api.publish("jobs")
    assert api.delete("queues/{v}/jobs/contents") == 204
    assert api.fetch("jobs") == []
