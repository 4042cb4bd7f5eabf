"""The API's errors, in RabbitMQ's words."""

from __future__ import annotations

from amqpg.broker.model.refusal import Refusal
from amqpg.codec.replies import Reply


class APIError(Exception):
    def __init__(self, status: int, error: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.document = {"error": error, "reason": reason}


class LoginRequired(APIError):
    def __init__(self, reason: str) -> None:
        super().__init__(401, "not_authorized", reason)


def bad_request(reason: str) -> APIError:
    return APIError(400, "bad_request", reason)


def not_allowed(reason: str = "User not authorised to access object") -> APIError:
    return APIError(401, "not_authorised", reason)


def not_found() -> APIError:
    """What the path names does not exist."""
    return APIError(404, "Object Not Found", "Not Found")


def lacking(reason: str) -> APIError:
    """What the request builds on does not exist."""
    return APIError(404, "not_found", reason)


def unavailable(reason: str) -> APIError:
    return APIError(503, "service_unavailable", reason)


def from_refusal(refusal: Refusal, method: str) -> APIError:
    if refusal.code is Reply.NOT_FOUND:
        return lacking(refusal.detail) if method in ("PUT", "POST") else not_found()
    if refusal.code is Reply.ACCESS_REFUSED:
        return not_allowed("Access refused.")
    if refusal.code is Reply.INTERNAL_ERROR:
        return unavailable(refusal.detail)
    return bad_request(refusal.detail)
