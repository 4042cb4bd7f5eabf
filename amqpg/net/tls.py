"""TLS through memory buffers, which works with any SSLContext, made before patching or after."""

from __future__ import annotations

import ssl

#: Asked for this much, OpenSSL keeps no part of a record back.
_LARGEST_RECORD = 16384


class Cipher:
    """One end of a TLS session. It touches no socket: `output` is what to send after each call."""

    def __init__(self, context: ssl.SSLContext, server_side: bool, server_name: str | None) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side, server_name)

    def shake_hands(self, received: bytes) -> bool:
        """Take the handshake as far as it goes; True once it is done."""
        self._incoming.write(received)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, received: bytes) -> bytes:
        """All that the whole records so far hold, which may be nothing."""
        if received:
            self._incoming.write(received)
        parts = []
        try:
            # Asking when there is nothing would cost an exception, which is dearer than a record.
            while self._incoming.pending:
                if part := self._session.read(_LARGEST_RECORD):
                    parts.append(part)
                elif parts:
                    break
                else:  # nothing that follows its close_notify would ever be consumed
                    raise ConnectionResetError("the peer closed the socket")
        except ssl.SSLWantReadError:
            pass
        return b"".join(parts)

    def encrypt(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._session.write(view) :]

    def output(self) -> bytes:
        return self._outgoing.read()

    def peer_certificate(self) -> dict[str, object] | None:
        """The peer's verified certificate, as `ssl.SSLSocket.getpeercert` gives it."""
        certificate = self._session.getpeercert()
        return dict(certificate) if certificate else None
