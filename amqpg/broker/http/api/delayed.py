"""Taking delayed messages out of their exchange, for a migration. RabbitMQ has no such endpoints.

A message's id is its due time and its position, so ids rise in the order in which they fall due.
"""

from __future__ import annotations

import base64
import logging
import re
from itertools import islice

from amqpg.broker.http.api.endpoint import Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import bad_request, not_found
from amqpg.broker.http.api.listing import json_response
from amqpg.broker.http.api.parked import whole_number
from amqpg.broker.model.delays import Schedule
from amqpg.broker.model.message import Message
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.router import routing_keys
from amqpg.broker.operations.browsing import read_copies
from amqpg.codec.tables import Encoded

log = logging.getLogger("amqpg.broker")
routes = Routes()

_DEFAULT_COUNT = 50
_MOST = 1000
#: An answer ends with the message that takes it past this many bytes.
_ENOUGH = 2**20
_ID = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def _waiting(call: Call, vhost: str, name: str) -> tuple[Queue, list[Schedule]]:
    visit = call.operator.enter(vhost)
    visit.permit("read", "exchange", name)
    queue = visit.vhost.exchange(name).waiting
    if queue is None:
        raise not_found()
    return queue, [each for each in queue.subqueues() if isinstance(each, Schedule)]


def _message(
    call: Call, queue: Queue, schedule: Schedule, due: int, position: int
) -> Message | None:
    """None unless it is still waiting when this returns."""
    if not schedule.timetable.has(due, position):
        return None
    if position in schedule.in_memory:
        return schedule.in_memory[position].message
    read = read_copies(queue, call.node.services.store, schedule, [position])
    return read.get(position) if schedule.timetable.has(due, position) else None


def _read_id(text: object) -> tuple[int, int]:
    found = _ID.fullmatch(str(text))
    if found is None:
        raise bad_request("an id is two numbers with a dash between them")
    return int(found[1]), int(found[2])


@routes.add("GET", "exchanges/<vhost>/<exchange:name>/delayed", tag="administrator")
def look(call: Call, vhost: str, name: str) -> Answer:
    count = min(whole_number(call, "count", _DEFAULT_COUNT), _MOST)
    clock = call.node.services.timers.clock
    earliest = clock() + whole_number(call, "least_delay", 0), -1
    after = max(_read_id(call.request.args.get("after", "0-0")), earliest)
    rows: list[Row] = []
    size = 0
    queue, schedules = _waiting(call, vhost, name)
    for schedule in schedules:
        for due, position in list(islice(schedule.timetable.after(*after), count)):
            call.pause()
            if size < _ENOUGH and (message := _message(call, queue, schedule, due, position)):
                size += len(message.header) + len(message.body)
                blind_keys = Encoded(message.blind_keys) if message.blind_keys else None
                row = {
                    "id": f"{due}-{position}",
                    "delay": due,
                    "routing_key": message.routing_key,
                    "bcc": routing_keys(blind_keys),
                    "content_header": base64.b64encode(message.header).decode(),
                    "payload": base64.b64encode(message.body).decode(),
                }
                rows.append(row)
    now = clock()
    return json_response(row | {"delay": max(1, row["delay"] - now)} for row in rows)


@routes.add("POST", "exchanges/<vhost>/<exchange:name>/delayed/discard", tag="administrator")
def discard(call: Call, vhost: str, name: str) -> Answer:
    given: list[object] = call.body().require("ids").get("ids", [])
    ids = [_read_id(each) for each in given]
    queue, schedules = _waiting(call, vhost, name)
    done = 0
    for due, position in ids:
        call.pause()
        for schedule in schedules:
            if message := _message(call, queue, schedule, due, position):
                queue.count_withdrawn(schedule.withdraw(due, position, message))
                done += 1
    call.operator.enter(vhost).wait_for_sync()
    text = "user %r discarded %d delayed messages of exchange %r in vhost %r"
    log.info(text, call.user, done, name, vhost)
    return {"done": done}
