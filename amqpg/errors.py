"""The exceptions of amqpg. The store and the outbox add their own below these.

Error
├── URLError                  the URL cannot be understood
├── EncodeError               a value has no AMQP form; nothing was sent
├── ProtocolError             the peer broke the protocol
│   └── DecodeError           ... with bytes that are not AMQP
├── Timeout                   a call's deadline passed
├── Closed                    the program itself closed this connection or channel
├── ConnectError              no connection could be made
│   ├── AuthenticationError   the broker refused the login or the virtual host
│   └── TLSError              a certificate or key is unusable, or the handshake failed
├── ConnectionLost            the connection dropped, or the broker closed it
├── ChannelError              the broker refused a request
│   ├── AccessRefused         403
│   ├── NotFound              404
│   ├── ResourceLocked        405
│   └── PreconditionFailed    406
├── PublishError
│   ├── Nacked                the broker refused the message
│   ├── Unroutable            no queue took it
│   ├── NotSent               it never left; safe to send again
│   └── Unconfirmed           it may have arrived
└── BrokerError               the embedded broker cannot start or go on
"""

from __future__ import annotations

from collections.abc import Iterator

MAX_ERROR_BYTES = 1000


class Error(Exception):
    """The root of the tree."""


class URLError(Error, ValueError):
    """The URL cannot be understood."""


class EncodeError(Error, ValueError):
    """A value has no AMQP form. Nothing was sent."""


class ProtocolError(Error):
    """The peer broke the protocol."""


class DecodeError(ProtocolError):
    """The peer sent bytes that are not AMQP 0-9-1."""


class Timeout(Error, TimeoutError):
    """A call's deadline passed."""


class Closed(Error):
    """The program itself closed this connection or channel."""


class ConnectError(Error):
    """No connection could be made."""


class AuthenticationError(ConnectError):
    """The broker refused the login or the virtual host."""


class TLSError(ConnectError):
    """A certificate or key is unusable, or the TLS handshake failed."""


class ConnectionLost(Error):
    """The connection dropped, or the broker closed it."""


class ChannelError(Error):
    """The broker refused a request, and closed the wire channel that carried it."""

    def __init__(self, reply_code: int, reply_text: str) -> None:
        super().__init__(reply_code, reply_text)
        self.reply_code = reply_code
        self.reply_text = reply_text

    def __str__(self) -> str:
        # The text quotes names that anyone may have chosen, and is bound for logs.
        text = self.reply_text
        return f"{self.reply_code} {text if text.isprintable() else repr(text)}"


class AccessRefused(ChannelError):
    """403: the user may not do that."""


class NotFound(ChannelError):
    """404: no such queue or exchange."""


class ResourceLocked(ChannelError):
    """405: the queue is exclusive to another connection."""


class PreconditionFailed(ChannelError):
    """406: the request contradicts what exists, or an argument is invalid."""


class PublishError(Error):
    """A publish was not confirmed."""


class Nacked(PublishError):
    """The broker refused the message."""


class Unroutable(PublishError):
    """No queue took the message."""


class NotSent(PublishError):
    """The message never left this process. It is safe to send it again."""


class Unconfirmed(PublishError):
    """The message was sent and no answer came. It may have arrived."""


class BrokerError(Error):
    """The embedded broker cannot start or go on."""


def describe(error: BaseException) -> str:
    """The error as short text that any database and any header can hold."""
    if isinstance(wrapped := getattr(error, "orig", None), BaseException):
        error = wrapped  # SQLAlchemy's wrapper would add the statement's parameters
    text = type(error).__name__
    if not isinstance(error, Exception):  # gevent's Timeout must not pass for ours
        text = f"{type(error).__module__}.{text}".removeprefix("builtins.")
    try:
        text += f": {error}"
    except Exception:
        pass
    encoded = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    return encoded[:MAX_ERROR_BYTES].decode(errors="ignore").strip()


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
