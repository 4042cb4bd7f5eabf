"""Answers in JSON, shaped by the query: `page`, `page_size`, `name`, `use_regex`, `sort`,
`sort_reverse` and `columns`.

A listing holds the model's own objects. It makes each one's row only as that is sent.
"""

from __future__ import annotations

import heapq
import json
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from werkzeug import Response

from amqpg.broker.http.api.body import check_pattern
from amqpg.broker.http.api.endpoint import Call, Row
from amqpg.broker.http.api.errors import APIError, bad_request
from amqpg.broker.http.streaming import json_chunks
from amqpg.broker.model.patterns import Pattern
from amqpg.broker.model.pausing import Pause, paced

T = TypeVar("T")

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
#: Of CPU time, for matching one request's pattern against all the names.
MAX_FILTER_SECONDS = 1.0
_MAX_COLUMNS = 100
_SORTED_AT_ONCE = 2000


def json_response(document: Any, status: int = 200) -> Response:
    """An iterator in `document` is written as an array, and a long one as it is read."""
    chunks = json_chunks(document)
    start = list(islice(chunks, 2))
    body = chain(start, chunks) if len(start) > 1 else start
    return Response(body, status, mimetype="application/json")


def one(call: Call, row: Row) -> Response:
    return json_response(_column_picker(call)(row))


def listing(
    call: Call,
    items: Iterable[T],
    describe: Callable[[T], Row],
    name_of: Callable[[T], str] | None = None,
) -> Response:
    """The items come in their default order. Only those that have names come in pages."""
    pick, paging = _column_picker(call), _paging(call) if name_of else None
    chosen = list(items)
    total = len(chosen)
    if paging and name_of:
        has_name = _name_filter(call)
        chosen = [item for item in paced(chosen, call.pause) if has_name(name_of(item))]
    if sort := call.request.args.get("sort"):
        path = sort.split(".")
        chosen = list(in_order(chosen, lambda item: _sort_key(describe(item), path), call.pause))
    if call.is_set("sort_reverse"):
        chosen.reverse()

    def rows(items: list[T]) -> Iterator[Row]:
        return (pick(describe(item)) for item in paced(items, call.pause))

    if paging is None:
        return json_response(rows(chosen))
    page, size = paging
    shown = chosen[(page - 1) * size : page * size]
    if page > 1 and not shown:
        reason = f"Page out of range, page: {page} page size: {size}, len: {len(chosen)}"
        raise APIError(400, "page_out_of_range", reason)
    return json_response(
        {
            "filtered_count": len(chosen),
            "item_count": len(shown),
            "items": rows(shown),
            "page": page,
            "page_count": -(-len(chosen) // size),
            "page_size": size,
            "total_count": total,
        }
    )


def in_order(items: Iterable[T], key: Callable[[T], Any], pause: Pause) -> Iterator[T]:
    """As `sorted` has them, but with pauses."""
    items = list(items)
    key_at = [key(item) for item in paced(items, pause)].__getitem__
    runs = [
        sorted(range(start, min(start + _SORTED_AT_ONCE, len(items))), key=key_at)
        for start in paced(range(0, len(items), _SORTED_AT_ONCE), pause)
    ]
    for at in heapq.merge(*runs, key=key_at):
        pause()
        yield items[at]


def _paging(call: Call) -> tuple[int, int] | None:
    """The page's number and size."""
    query = call.request.args
    if "page" not in query:
        return None
    try:
        page, size = int(query["page"]), int(query.get("page_size", DEFAULT_PAGE_SIZE))
    except ValueError:
        raise bad_request("Pagination parameters are invalid") from None
    if page < 1 or not 1 <= size <= MAX_PAGE_SIZE:
        reason = f"Invalid pagination parameters: page number {page}, page size {size}"
        raise APIError(400, "invalid_pagination_parameters", reason)
    return page, size


def _name_filter(call: Call) -> Callable[[str], bool]:
    """Case is ignored."""
    wanted = call.request.args.get("name", "")
    if not call.is_set("use_regex"):
        wanted = wanted.lower()
        return lambda name: wanted in name.lower()
    check_pattern(wanted, "name")
    return pattern_filter(f"(?i){wanted}", "name")


def pattern_filter(text: str, parameter: str) -> Callable[[str], bool]:
    try:
        pattern = Pattern(text)
    except ValueError as error:
        raise bad_request(f"{parameter} is not a regular expression: {error}") from None
    spent = 0.0

    def matches(name: str) -> bool:
        nonlocal spent
        began = time.thread_time()
        try:
            if spent < MAX_FILTER_SECONDS:
                return pattern.is_found_in(name)
        except TimeoutError:
            pass
        finally:
            spent += time.thread_time() - began
        raise bad_request(f"{parameter} is a regular expression that takes too long to match")

    return matches


def _sort_key(row: Row, path: list[str]) -> tuple[int, Any]:
    """Values of different types, and missing ones, have an order too."""
    value: Any = row
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None:
        return 0, 0
    if isinstance(value, (int, float)):
        return 1, value
    return (2, value) if isinstance(value, str) else (3, json.dumps(value, sort_keys=True))


def _column_picker(call: Call) -> Callable[[Row], Row]:
    columns = call.request.args.get("columns")
    if not columns:
        return lambda row: row
    paths = [column.split(".") for column in columns.split(",")]
    if len(paths) > _MAX_COLUMNS:
        raise bad_request(f"columns has more than {_MAX_COLUMNS} names")
    return lambda row: _picked(row, paths)


def _picked(value: Any, paths: list[list[str]]) -> Any:
    if [] in paths:
        return value
    if isinstance(value, (list, Iterator)):
        items = (_picked(item, paths) for item in value)
        return list(items) if isinstance(value, list) else items
    if not isinstance(value, dict):
        return value
    return {
        key: _picked(value[key], [path[1:] for path in paths if path[0] == key])
        for key in dict.fromkeys(path[0] for path in paths)
        if key in value
    }
