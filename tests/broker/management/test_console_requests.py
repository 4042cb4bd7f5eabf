"""What the console's page asks of the management port."""

from contextlib import closing


def fetch(api, target, **headers):
    with closing(api.connection()) as client:
        client.request("GET", target, headers=api.headers() | headers)
        response = client.getresponse()
        return response.status, response.headers, response.read()


def test_the_page_needs_no_login_and_its_requests_do_with_no_challenge(ours):
    _, api = ours()
    api.declare("private")
    status, headers, html = fetch(api.using(None), "/", **{"Sec-Fetch-Site": "cross-site"})
    assert (status, b"private" in html) == (200, False)
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    target = "/console?path=queues/%252F/private"
    status, headers, _ = fetch(api.using("guest:wrong"), target)
    assert (status, headers["WWW-Authenticate"]) == (401, None)
    assert fetch(api, target)[0] == 200
    assert fetch(api, target, **{"Sec-Fetch-Site": "cross-site"})[0] == 403


def test_figures_cover_a_vhost_that_is_newer_than_the_history_and_hold_no_hash(ours):
    _, api = ours()
    api.put("vhosts/new")
    api.put("users/ann", {"password": "x", "tags": "management"})
    api.put("permissions/new/ann", {"configure": "", "write": "", "read": ""})
    hers = api.using("ann:x").get("console/figures")
    assert (hers["vhosts"], hers["history"]["ready"][0], "users" in hers) == (["new"], 0, False)
    assert {"name": "ann", "tags": ["management"], "vhosts": ["new"]} in api.get("console/figures")[
        "users"
    ]
