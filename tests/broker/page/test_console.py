"""The page on the management port: the login, and each action."""

import pytest

import amqpg
from amqpg.broker import Permissions, User
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop

MARKUP = "</pre></script><img src=x><b>&amp;"


def depth(api, queue):
    return api.get(f"queues/{{v}}/{queue}")["messages_ready"]


def test_a_login_is_refused_by_name_outlasts_a_reload_and_ends(ours, page):
    users = [User("änn", "pass:wörd", tags=("management",)), User("app", "secret")]
    broker, _ = ours(users=users, definitions={"queues": [{"name": "jobs"}]})
    page.log_in(broker.management_url, "änn", "wrong", "Login refused")
    page.shows("#refusal", "Login failed")
    page.log_in(None, "app", "secret", "Login refused")
    page.shows("#refusal", "Not management user")
    page.log_in(None, "änn", "pass:wörd")
    page.driver.refresh()
    page.shows("#list td", "jobs")
    page.click("Log out")
    page.shows("#state", "Logged out")
    assert page.rows() == []


def test_parked_messages_are_seen_as_text_sent_back_and_discarded(ours, page):
    broker, api = ours()
    api.declare("jobs")
    api.declare("jobs.dead")
    for error in [MARKUP] * 3 + ["TimeoutError"] * 2 + ["KeyError"]:
        headers = {"x-error": error, "x-traceback": f"Traceback\n{error}", MARKUP: 2**63 - 1}
        api.publish("jobs.dead", f"body\n{error}", headers=headers)
    page.log_in(broker.management_url)
    page.table("dead")
    page.click("jobs.dead")
    groups = eventually(lambda: page.rows("#messages"))
    counts = [(MARKUP, "3"), ("TimeoutError", "2"), ("KeyError", "1")]
    assert [(group["Error"], group["Messages"]) for group in groups] == counts
    page.find(".message summary").click()
    assert page.texts(".message pre") == [f"Traceback\n{MARKUP}", f"body\n{MARKUP}"]
    page.shows(".message dl", f"{MARKUP}{2**63 - 1}")
    assert page.run("return document.querySelectorAll('img, #messages b').length") == 0

    page.click("Discard", ".message[open]")
    page.confirm("Discard", "Discard 1 message?")
    eventually(lambda: len(page.texts(".message")) == 5)
    page.click("Show", "#messages tr:nth-child(2)")
    eventually(lambda: page.texts(".message summary .red") == ["TimeoutError"] * 2)
    page.click("Send back", "#messages tr:nth-child(2)")
    page.confirm("Send back", "Send 2 messages back?")
    assert api.payloads("jobs") == ["body\nTimeoutError"] * 2
    eventually(lambda: len(page.texts(".message")) == 3)
    page.click("Discard all")
    page.confirm("Cancel")
    assert depth(api, "jobs.dead") == 3
    page.click("Discard all")
    api.publish("jobs.dead", "after the question")
    page.confirm("Discard", "Discard 3 messages?")
    assert api.payloads("jobs.dead") == ["after the question"]


def test_a_queue_is_published_to_looked_at_purged_and_deleted(ours, page):
    broker, api = ours()
    api.declare("..")  # which a browser would take out of a path
    page.log_in(broker.management_url)
    page.click("..")
    page.click("Publish")
    page.fill(headers="{oops", body="héllo")
    page.click("Publish", "dialog")
    page.shows("dialog .notice", "The headers must be JSON")
    page.fill(headers='{"tenant": "a"}')
    page.confirm("Publish")
    page.click("Look")
    page.shows(".message", "héllo")
    api.publish("..", "1234")
    page.click("Purge")
    page.confirm("Purge", "2 ready messages (10 B)")
    assert depth(api, "..") == 0
    page.click("Delete")
    page.confirm("Delete", "0 ready messages")
    assert api.get("queues") == []


def test_closing_a_connection_says_what_goes_with_it(ours, page):
    broker, api = ours()
    page.log_in(broker.management_url)
    with amqpg.Connection(broker.url, name="worker") as connection:
        channel = connection.channel()
        channel.declare_queue("mine", exclusive=True)
        api.publish("mine")
        [before] = api.get("connections")
        page.go("connections")
        page.click("Close")
        page.confirm("Close", "1 exclusive queue, with 1 message")
        eventually(lambda: before["name"] not in [each["name"] for each in api.get("connections")])


def test_a_policy_is_added_edited_and_deleted_and_asks_before_it_drops(ours, page):
    broker, api = ours()
    api.declare("jobs")
    for _ in range(3):
        api.publish("jobs")
    page.log_in(broker.management_url + "#policies")
    page.click("Add a policy")
    page.fill(name="short", pattern="^j", definition='{"overflow": "drop-head"}')
    page.confirm("Save")
    page.click("Edit")
    page.fill(definition='{"max-length": 1}')
    page.click("Save", "dialog")
    page.shows("dialog", "1 queue, with 3 ready messages")
    assert depth(api, "jobs") == 3
    page.confirm("Apply")
    assert depth(api, "jobs") == 1
    page.click("Delete")
    page.confirm("Delete")
    assert api.get("policies") == []


def test_a_user_is_added_permitted_retagged_with_the_same_password_and_deleted(ours, page):
    broker, api = ours()
    page.log_in(broker.management_url + "#users?filter=ann")
    page.click("Add a user")
    page.fill(user="ann", password="secret")
    page.confirm("Save")
    page.click("Permissions")
    page.fill(configure="^ann")
    page.confirm("Save")
    assert api.get("permissions/{v}/ann")["configure"] == "^ann"
    page.click("Edit")
    page.fill(tags="management, monitoring")
    page.confirm("Save")
    assert api.using("ann:secret").get("whoami")["tags"] == ["management", "monitoring"]
    page.click("Delete")
    page.confirm("Delete", "Delete the user “ann”?")
    assert [user["name"] for user in api.get("users")] == ["guest"]


def test_a_user_is_offered_only_what_they_may_do(ours, page):
    permissions = {"a": Permissions("", "", "^jobs$")}
    users = [User("ann", "x", permissions=permissions, tags=("management",)), User("app", "x")]
    queues = [
        {"vhost": "a", "name": "jobs"},
        {"vhost": "a", "name": "pay"},
        {"vhost": "b", "name": "b"},
    ]
    broker, _ = ours(users=users, vhosts=["a", "b"], definitions={"queues": queues})
    with amqpg.Connection(f"amqp://app:x@127.0.0.1:{broker.port}/a") as connection:
        connection.channel().declare_queue("jobs", passive=True)
        page.log_in(broker.management_url, "ann", "x")
        assert [row["Queue"] for row in page.rows()] == ["jobs", "pay"]
        assert (page.table("connections"), page.texts("#tab-users")) == ([], [])
    page.table("policies")
    assert page.texts("#add button") == []
    for queue, offered in ("jobs", ["Purge", "Look"]), ("pay", []):
        page.go(f"queue/a/{queue}")
        page.shows("#messages", "Messages")
        assert page.texts("#detail button") == offered
