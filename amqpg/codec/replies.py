"""The reply codes of close and return that either end sends or looks for."""

from enum import IntEnum


class Reply(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    INVALID_PATH = 402
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541

    @property
    def closes_connection(self) -> bool:
        """Whether this is a hard error. The others close one channel."""
        return self >= 500 or self in (Reply.CONNECTION_FORCED, Reply.INVALID_PATH)
