"""Run by Django's own test runner, on each database."""

import contextlib
import io
import json
import logging
import threading
import time
from decimal import Decimal
from unittest import mock

from django.conf import settings
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.db import DatabaseError, IntegrityError, close_old_connections, connection, transaction
from django.test import TestCase, TransactionTestCase, override_settings, tag

import amqpg
from amqpg.broker import Broker
from amqpg_outbox import PermanentFailure, SetupError, TransactionEnded
from amqpg_outbox.db import savepoints
from amqpg_outbox.django import outbox, services, subscribe, testing
from tests.outbox.django_shop.models import Invoice, Order
from tests.outbox.django_shop.subscribers import Price, steps
from tests.support.waiting import eventually

PAGE = "/admin/amqpg_outbox/deadevent/"

logging.disable(logging.ERROR)  # most cases stage a failure


def add(payload, type="order.created", **options):
    with transaction.atomic(options.get("using")):
        return outbox.add(type, payload, **options)


def pending(**options):
    return [event.payload for event in outbox.pending(**options)]


def invoices():
    return list(Invoice.objects.order_by("id").values_list("text", flat=True))


def fail_once(event):
    if event.attempt == 1:
        raise RuntimeError("not yet")


def give_up(event):
    raise PermanentFailure("<b>no van</b>")


def manage(*arguments):
    call_command("outbox", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def in_thread(work):
    def run():
        with contextlib.closing(connection):
            work()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


class InATestCase(TestCase):
    databases = frozenset({"default", "other"})

    def tearDown(self):
        steps.clear()

    def test_add_is_refused_outside_an_atomic_block_of_its_own_database(self):
        with self.assertRaisesRegex(SetupError, "atomic"):
            outbox.add("a", 1)
        with self.assertRaisesRegex(SetupError, "atomic"), transaction.atomic("other"):
            outbox.add("a", 1)

    def test_using_chooses_the_database(self):
        with self.assertRaisesRegex(SetupError, "no relay serves"):
            add("a", using="other")
        with self.settings(AMQPG_OUTBOX=settings.AMQPG_OUTBOX | {"DATABASES": [*self.databases]}):
            add("a", using="other")
            assert (pending(using="default"), pending(using="other")) == ([], ["a"])
            assert (testing.deliver(), invoices()) == (1, ["a"])

    def test_a_failed_attempt_leaves_nothing_and_raises_in_the_test(self):
        steps["a"] = fail_once
        add("a", key=1), add("b", key=1)
        with self.assertRaisesRegex(RuntimeError, "not yet"):
            testing.deliver()
        assert "a" not in invoices()[1:]
        testing.deliver(skip_delays=True)
        assert invoices() == ["a", "b"]

    def test_a_duplicate_has_no_effect(self):
        add("a", event_id=1), add("a", event_id=1)
        assert (testing.deliver(), invoices()) == (2, ["a"])

    def test_events_that_handlers_add_are_delivered_and_hooks_run(self):
        steps["a"] = lambda event: outbox.add("order.changed", "b", key=1)
        add("a")
        assert (testing.deliver(), invoices()) == (2, ["a", "b", "hook"])

    def test_batches_are_decoded(self):
        for total in ("0.10", "0.20"):
            add(Price(Decimal(total)), "order.priced")
        testing.deliver()
        assert invoices() == ["Decimal('0.30')"]

    def test_scheduled_events_wait_and_can_be_cancelled(self):
        first, _ = add("a", delay=600), add("b", delay=600)
        with transaction.atomic():
            assert outbox.cancel(first)
        assert (testing.deliver(), len(outbox.scheduled())) == (0, 1)
        assert (testing.deliver(skip_delays=True), invoices()) == (1, ["b"])

    def test_a_handler_that_spoils_its_transaction_has_failed(self):
        def swallow(event):
            with contextlib.suppress(IntegrityError):
                Invoice.objects.create(id=Invoice.objects.get().id)

        for step in (swallow, lambda event: transaction.set_rollback(True)):
            steps["a"] = step
            add("a")
            with self.assertRaises(TransactionEnded):
                testing.deliver(skip_delays=True)
            assert invoices() == []

    def test_a_handler_with_a_session_parameter_is_refused(self):
        with self.assertRaisesRegex(TypeError, "one argument"):
            subscribe("a", queue="q")(lambda session, event: None)

    def test_the_models_need_no_further_migration(self):
        call_command("makemigrations", "amqpg_outbox", check=True, dry_run=True, verbosity=0)

    def test_the_admin_page_shows_the_dead_table_without_a_broker_and_checks_permissions(self):
        id = add("<i>lost</i>", "nobody.listens")
        testing.deliver()
        user = User.objects.create(username="staff", is_staff=True)
        self.client.force_login(user)
        assert self.client.get(PAGE).status_code == 403
        user.user_permissions.add(Permission.objects.get(codename="view_deadevent"))
        page = self.client.get(PAGE)
        for text in ("&lt;i&gt;lost", "The dead queue cannot be read"):
            self.assertContains(page, text)
        form = {"database": "default", "id": id}
        assert self.client.post(PAGE, form | {"action": "replay"}).status_code == 403
        user.user_permissions.add(Permission.objects.get(codename="change_deadevent"))
        assert self.client.post(PAGE, form | {"action": "discard"}).status_code == 403
        self.client.post(PAGE, form | {"action": "replay"})
        assert (pending(), outbox.status().dead) == (["<i>lost</i>"], 0)


class Committing(TransactionTestCase):
    def setUp(self):
        self.stack = contextlib.ExitStack()
        self.addCleanup(testing.clear)
        self.addCleanup(steps.clear)
        self.addCleanup(self.stack.close)

    def start(self):
        self.url = self.stack.enter_context(Broker.in_memory(port=0)).url
        config = settings.AMQPG_OUTBOX | {"AMQP_URL": self.url}
        self.stack.enter_context(override_settings(AMQPG_OUTBOX=config))
        for make in reversed(services().values()):  # so the relay has to declare the queue
            self.stack.enter_context(make())

    def held(self):
        status = json.loads(manage("status", "--json"))
        return sum(each["held"].get("parked", 0) for each in status.get("subscribers", []))

    def dead(self):
        return json.loads(manage("dead", "list", "--queue", "shop.billing", "--json"))["count"]

    def test_an_event_shares_the_fate_of_its_block(self):
        with contextlib.suppress(KeyError), transaction.atomic():
            outbox.add("a", "rolled back", key=1)
            raise KeyError
        with transaction.atomic():
            outbox.add("a", "first", key=1)
            with contextlib.suppress(KeyError), transaction.atomic():
                outbox.add("a", "in a savepoint", key=1)
                raise KeyError
            outbox.add("a", "second", key=1)
        assert pending() == ["first", "second"]

    @tag("server")
    def test_a_keys_events_are_in_the_order_of_their_commits(self):
        for _ in range(2):
            with transaction.atomic():
                outbox.add("a", "committed last", key=1)
                in_thread(lambda: add("committed first", key=1)).join()
            assert pending()[-2:] == ["committed first", "committed last"]
            connection.close()

    @tag("server")
    def test_so_are_those_that_a_handler_adds(self):
        def overtaken(event):
            outbox.add("order.created", "last", key=1)
            in_thread(lambda: add("first", key=1)).join()

        steps["a"] = overtaken
        add("a")
        with Broker.in_memory(port=0) as broker, amqpg.Connection(broker.url) as client:
            config = settings.AMQPG_OUTBOX | {"AMQP_URL": broker.url}
            with override_settings(AMQPG_OUTBOX=config):
                subscriber, relay = (make() for make in services().values())
                assert relay.run_once() == 1
                with subscriber:
                    eventually(lambda: invoices() == ["a"])
            assert client.channel().get("shop.billing") is None
        assert pending() == ["first", "last"]

    @tag("server")
    def test_a_savepoint_that_is_rolled_back_holds_up_nobody(self):
        if connection.vendor == "mysql":
            self.addCleanup(connection.close)
            connection.close()
            with mock.patch.object(savepoints, "leaves_locks", lambda raw: True):
                connection.cursor().execute(
                    "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"
                )
        with transaction.atomic():
            first = transaction.savepoint()
            outbox.add("a", "undone", key=1)
            transaction.savepoint_rollback(first)
            with transaction.atomic():
                outbox.add("a", "kept", key=1)
                with contextlib.suppress(KeyError), transaction.atomic():
                    outbox.add("a", "undone", key=1)
                    raise KeyError
                savepoint = transaction.savepoint()
                outbox.add("a", "undone", key=1)
                transaction.savepoint_rollback(savepoint)
            in_thread(lambda: add("other", key=1)).join(30)
            outbox.add("a", "last", key=1)
        assert pending() == ["other", "kept", "last"]

    @tag("server")
    def test_a_lost_connection_is_djangos_error_and_commits_nothing(self):
        with self.assertRaises(DatabaseError), transaction.atomic():
            Order.objects.create()
            outbox.add("a", 1, key=1)
            self.kill_connection()
        assert (Order.objects.count(), pending()) == (0, [])

    def kill_connection(self):
        is_mysql = connection.vendor == "mysql"
        with connection.cursor() as cursor:
            cursor.execute("SELECT CONNECTION_ID()" if is_mysql else "SELECT pg_backend_pid()")
            [(id,)] = cursor.fetchall()
        killing = "KILL %s" if is_mysql else "SELECT pg_terminate_backend(%s, 30000)"
        in_thread(lambda: connection.cursor().execute(killing, [id])).join()

    def test_handlers_commit_once_and_in_order_and_then_their_hooks_run(self):
        hooks = []

        def hook_then_fail(event):
            transaction.on_commit(lambda: hooks.append((event.attempt, "a" in invoices())))
            assert Invoice.objects.filter(id__regex=r"\d").exists()  # a function of Django's
            fail_once(event)

        def close_once(event):
            if event.attempt == 1:
                close_old_connections()

        steps.update(a=hook_then_fail, b=close_once)
        add("a", key=1), add("b", key=1), add("c", "order.mailed", key=1)
        self.start()
        eventually(lambda: len(invoices()) >= 3)
        assert (invoices(), hooks) == (["a", "b", "atomic: False"], [(2, True)])

    def test_a_view_writes_while_a_handler_that_has_written_sleeps(self):
        is_sleeping = threading.Event()
        steps["a"] = lambda event: (is_sleeping.set(), time.sleep(0.2))
        self.start()
        add("a")
        assert is_sleeping.wait(60)
        add("b")
        eventually(lambda: len(invoices()) == 2)

    @tag("server")
    def test_a_handler_that_loses_its_connection_runs_again_and_uses_no_attempt(self):
        attempts = []

        def lose(event):
            attempts.append(event.attempt)
            if len(attempts) == 1:
                self.kill_connection()
            Invoice.objects.count()

        steps["a"] = lose
        self.start()
        add("a")
        eventually(invoices)
        assert (invoices(), attempts) == (["a"], [1, 1])

    @tag("server")
    def test_so_does_one_that_loses_a_deadlock(self):
        ids = [Order.objects.create().id for _ in range(2)]
        attempts, both = [], threading.Barrier(2)

        def lock(event):
            attempts.append(event.attempt)
            first, second = ids if event.payload == "a" else ids[::-1]
            Order.objects.filter(id=first).update(version=1)
            if len(attempts) <= 2:
                both.wait(60)
            Order.objects.filter(id=second).update(version=1)

        steps.update(a=lock, b=lock)
        add("a"), add("b")
        self.start()
        eventually(lambda: len(invoices()) == 2)
        assert len(attempts) > 2 and set(attempts) == {1}

    def test_the_commands_and_the_admin_page_see_and_free_held_keys(self):
        steps.update(a=give_up, b=give_up, c=give_up)
        ids = {key: add(key, key=key) for key in "abc"}
        for key in "abc":
            add(f"after {key}", key=key)
        self.start()
        eventually(lambda: self.held() == 3 and self.dead() == 3)
        with self.assertRaises(CommandError):
            manage("status", "--check")
        assert "in give_up" in manage("dead", "list", "--queue", "shop.billing", "--traceback")
        self.client.force_login(User.objects.create(is_staff=True, is_superuser=True))
        self.assertContains(self.client.get("/admin/"), PAGE)
        page = self.client.get(PAGE)
        for text in ("&lt;b&gt;no van", "Held key", *ids.values()):
            self.assertContains(page, text)
        steps.clear()
        for key, action in zip("abc", ("replay", "discard", "release"), strict=True):
            form = {"database": "default", "queue": "shop.billing", "id": ids[key]}
            assert self.client.post(PAGE, form | {"action": action}).status_code == 302
            eventually(lambda key=key: f"after {key}" in invoices())
        assert invoices() == ["a", "after a", "after b", "after c"]
        assert "discarded 1" in manage("dead", "discard", "--all", "--queue", "shop.billing")
