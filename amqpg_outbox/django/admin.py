"""The admin's page of dead events and held keys."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, PermissionDenied
from django.db.transaction import atomic
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

import amqpg
from amqpg_outbox.django import conf, handlers
from amqpg_outbox.django.borrowing import borrowing_engine, joined
from amqpg_outbox.django.models import DeadEvent
from amqpg_outbox.relay.dead_table import DeadTable
from amqpg_outbox.subscriber.queues import DeadQueue

_SHOWN = 100
_BROKER_SECONDS = 5.0
_RESULTS = {"replay": "Replayed", "discard": "Discarded", "release": "Released"}


@admin.register(DeadEvent)
class DeadEventAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="amqpg_outbox_deadevent_changelist")]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        if not self.has_view_or_change_permission(request):
            raise PermissionDenied
        connection = conf.current().connect(reconnect=False, timeout=_BROKER_SECONDS)
        with contextlib.closing(connection):
            if request.method == "POST":
                self._act(request, connection)
                return HttpResponseRedirect(request.path)
            places = [*_dead_tables(), *_dead_queues(connection)]
        context = {
            **self.admin_site.each_context(request),
            "title": "Dead events and held keys",
            "places": places,
            "may_change": self.has_change_permission(request),
            "may_delete": self.has_delete_permission(request),
        }
        return TemplateResponse(request, "amqpg_outbox/dead_events.html", context)

    def _act(self, request: HttpRequest, connection: amqpg.Connection) -> None:
        action, ids = request.POST.get("action", ""), request.POST.getlist("id")
        alias, queue = request.POST.get("database", ""), request.POST.get("queue", "")
        if action not in _RESULTS or alias not in conf.current().aliases:
            raise BadRequest("no such action or database")
        is_discard = action == "discard"
        if not (self.has_delete_permission if is_discard else self.has_change_permission)(request):
            raise PermissionDenied
        if not ids:
            self.message_user(request, "Select some events first.", messages.WARNING)
            return
        try:
            count = _apply(action, ids, alias, queue, connection)
        except amqpg.Error as error:
            self.message_user(request, f"The broker failed: {error}", messages.ERROR)
            return
        result = f"{_RESULTS[action]} {count} of {len(ids)} in {queue or alias}."
        self.message_user(request, result)
        LogEntry.objects.create(
            user_id=request.user.pk,
            content_type=ContentType.objects.get_for_model(DeadEvent),
            object_repr=result[:200],
            action_flag=DELETION if is_discard else CHANGE,
            change_message=", ".join(ids),
        )


def _apply(action: str, ids: list[str], alias: str, queue: str, broker: amqpg.Connection) -> int:
    settings = conf.current()
    if action == "release":
        with atomic(alias), joined(alias) as connection:
            return sum(settings.inbox.release(connection, id, queue=queue) for id in ids)
    if queue:
        dead_queue = DeadQueue(broker, queue)
        return dead_queue.replay(ids) if action == "replay" else dead_queue.discard(ids)
    table = DeadTable(settings.outbox, borrowing_engine(alias))
    with atomic(alias):
        return table.replay(ids) if action == "replay" else table.discard(ids)


def _dead_tables() -> Iterator[dict[str, Any]]:
    for alias in conf.current().aliases:
        table = DeadTable(conf.current().outbox, borrowing_engine(alias))
        yield {"database": alias, "count": table.count(), "events": table.peek(_SHOWN)}


def _dead_queues(broker: amqpg.Connection) -> Iterator[dict[str, Any]]:
    """Held keys are in the database, so they show while the broker is down."""
    places: dict[str, dict[str, Any]] = {
        name: {"database": queue.alias} for name, queue in handlers.queues.items()
    }
    for alias in conf.current().aliases:
        with joined(alias) as connection:
            for status in conf.current().inbox.status(connection):
                held = {"held": sum(status.held.values()), "held_keys": status.held_keys}
                places[status.queue] = {"database": alias, **held}
    for name, place in sorted(places.items()):
        dead_queue = DeadQueue(broker, name)
        place |= {"queue": name, "count": 0}
        try:
            with contextlib.suppress(amqpg.NotFound):  # its subscriber has yet to run
                place |= {"count": dead_queue.count(), "events": dead_queue.peek(_SHOWN)}
        except amqpg.Error as error:
            place["error"] = str(error)
        yield place
