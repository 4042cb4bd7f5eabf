"""The broker's TLS port."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from amqpg.errors import BrokerError, TLSError

if TYPE_CHECKING:
    import ssl

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class BrokerTLS:
    #: PEM files. The key may stand in the certificate's file.
    certificate: _Path
    key: _Path | None = None
    _: KW_ONLY
    key_password: str | None = field(default=None, repr=False)
    port: int = 5671
    #: With this, clients must show a certificate signed by one of the file's authorities.
    client_ca: _Path | None = None
    #: False lets in clients that show none. One that is shown is still checked.
    require_client_certificate: bool = True
    #: Offer SASL EXTERNAL, which logs a client in as its certificate's common name.
    login_by_certificate: bool = False

    def __post_init__(self) -> None:
        for name in ("certificate", "key", "client_ca"):
            # Taken for a path, a private key would be quoted in "no such file".
            if "-----BEGIN" in str(getattr(self, name)):
                raise TLSError(f"TLS {name} is the path of a PEM file, not its text")
        if not (type(self.port) is int and 0 <= self.port < 2**16):
            raise BrokerError(f"the TLS port must be from 0 to 65535, not {self.port!r}")
        if self.login_by_certificate and self.client_ca is None:
            raise BrokerError("login_by_certificate needs client_ca, to check certificates with")

    def expiry(self) -> float:
        """When the certificate ends, in seconds since the epoch. 0 if it is not valid now."""
        import ssl

        # The standard library reads a certificate only as a peer's, so this shakes its own hand.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname = False
        trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        serving = self.context()
        serving.verify_mode = ssl.CERT_NONE
        trusting.load_verify_locations(self.certificate)
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = trusting.wrap_bio(to_client, to_server)
        server = serving.wrap_bio(to_server, to_client, server_side=True)
        for end in (client, server) * 3:
            try:
                end.do_handshake()
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError:
                return 0
        return ssl.cert_time_to_seconds(str((client.getpeercert() or {})["notAfter"]))

    def context(self, kind: type[ssl.SSLContext] | None = None) -> ssl.SSLContext:
        import ssl  # a megabyte that a broker without TLS does not need

        context = (kind or ssl.SSLContext)(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and up
        loading = f"the certificate {os.fspath(self.certificate)!r} with its key and key password"
        try:
            # An empty password keeps OpenSSL from asking for one on the terminal.
            context.load_cert_chain(self.certificate, self.key, self.key_password or "")
            if self.client_ca is not None:
                loading = f"the client CA file {os.fspath(self.client_ca)!r}"
                context.load_verify_locations(self.client_ca)
                required = self.require_client_certificate
                context.verify_mode = ssl.CERT_REQUIRED if required else ssl.CERT_OPTIONAL
        except OSError as error:
            raise TLSError(f"cannot load {loading}: {error}") from None
        return context
