"""The client's TLS options, and the context and server name that they give for an address.

`ssl` is imported only when an `amqps://` address is dialled, so that `import amqpg` may come
before monkey-patching. A caller's context is only ever read: besides being theirs, one that
was made before patching recurses for ever when an option is set on it.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NoReturn

from amqpg.client.url import Address
from amqpg.errors import TLSError

if TYPE_CHECKING:
    from ssl import SSLContext

_ADD_CERTIFICATE = "add TLS(certificate=...), or certfile in the URL"
_TRUST = ("ca", "ca_directory", "ca_data")


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Options for `amqps://` URLs. Without any, the system's CAs and the host name are checked.

    A URL's own TLS parameters override these. Files are read at each connection attempt, so a
    reconnect picks up a renewed certificate.
    """

    ca: str | os.PathLike[str] | None = None
    """A PEM file of the CAs to trust, in place of the system's."""
    ca_directory: str | os.PathLike[str] | None = None
    """The same, as a directory that `openssl rehash` has prepared."""
    ca_data: str | bytes | None = field(default=None, repr=False)
    """The same, as PEM text or DER bytes."""
    certificate: str | os.PathLike[str] | None = None
    """A PEM file of the client's certificate chain. It may hold the key too."""
    key: str | os.PathLike[str] | None = None
    key_password: str | bytes | None = field(default=None, repr=False)
    server_name: str | Literal[False] | None = None
    """The name to ask for and check, in place of the dialled host. False does neither."""
    verify: bool = True
    """False accepts any certificate from anyone. For development only."""
    context: SSLContext | None = None
    """A context of your own, used as it is. Only `server_name` goes with it."""

    def __post_init__(self) -> None:
        # An unset environment variable must not be what turns a check off.
        if not isinstance(self.verify, bool):
            raise TLSError("TLS verify is True or False; to trust a private CA, pass ca=")
        for name in (*_TRUST, "certificate", "key", "server_name"):
            value = getattr(self, name)
            if isinstance(value, str | bytes) and not value:
                raise TLSError(f"TLS {name} is empty; give it a value or leave it out")
            # Taken for a path, a private key would be quoted in "no such file".
            if name != "ca_data" and "-----BEGIN" in str(value):
                raise TLSError(f"TLS {name} is the path of a PEM file, not its text")
        if self.server_name is not False and not isinstance(self.server_name, str | None):
            raise TLSError("TLS server_name is a host name, or False to send and check none")
        if self.context is not None:
            self._check_context(self.context)

    def _check_context(self, context: SSLContext) -> None:
        # Not isinstance: patching rebinds ssl.SSLContext to a subclass, which older contexts fail.
        if not hasattr(context, "wrap_bio"):
            raise TLSError(f"tls= takes amqpg.TLS or ssl.SSLContext, not {type(context).__name__}")
        loaded = (*_TRUST, "certificate", "key", "key_password")
        if any(getattr(self, name) for name in loaded) or not self.verify:
            raise TLSError(
                "your own SSLContext is never modified, so CA, certificate, key and verify "
                "settings cannot go with it, in TLS() or in the URL; set them on the context"
            )
        if self.server_name is False and context.check_hostname:
            raise TLSError("your SSLContext checks the host name, so it needs a server name")


def check_tls(address: Address, tls: TLS | SSLContext | None) -> TLS | None:
    """Return the options in force for `address`, or None if it is plain. Reads no file."""
    if not address.secure:
        if tls is not None:
            raise TLSError(f"tls= was given, but the URL of {address} is plain; use amqps://")
        return None
    overrides = dict(address.tls)
    if overrides.keys() & _TRUST:  # The URL's CAs replace the caller's, in whichever form.
        overrides = dict.fromkeys(_TRUST) | overrides
    options = replace(tls if isinstance(tls, TLS) else TLS(context=tls), **overrides)
    if options.certificate is None and (options.key or options.key_password):
        raise TLSError(f"a TLS key or key password needs its certificate; {_ADD_CERTIFICATE}")
    if address.mechanisms == ("EXTERNAL",) and not (options.certificate or options.context):
        raise TLSError(f"auth_mechanism=external needs a client certificate; {_ADD_CERTIFICATE}")
    return options


def prepare_tls(
    address: Address, tls: TLS | SSLContext | None
) -> tuple[SSLContext, str | None] | None:
    """Return the context and the server name to dial `address` with, or None if it is plain."""
    options = check_tls(address, tls)
    if options is None:
        return None
    context = options.context or _make_context(options)
    if options.server_name is False:
        return context, None
    # Certificates name neither an IPv6 zone nor the dot that ends an absolute host name.
    return context, options.server_name or address.host.partition("%")[0].rstrip(".")


def _make_context(options: TLS) -> SSLContext:
    import ssl

    try:
        context = ssl.create_default_context(
            cafile=options.ca, capath=options.ca_directory, cadata=options.ca_data
        )
    except (OSError, TypeError) as error:  # TypeError is for text that is not ASCII
        sources = [f"the CA file {str(options.ca)!r}, which must be PEM"] if options.ca else []
        sources += ["the CA data, which must be PEM text or DER bytes"] if options.ca_data else []
        raise TLSError(f"cannot load {', or '.join(sources) or 'the CAs'}: {error}") from error
    context.check_hostname = options.verify and options.server_name is not False
    if not options.verify:
        context.verify_mode = ssl.CERT_NONE
    if options.certificate is not None:
        _load_certificate(context, options.certificate, options)
    return context


def _load_certificate(
    context: SSLContext, certificate: str | os.PathLike[str], options: TLS
) -> None:
    key = repr(str(options.key or certificate))

    def refuse_to_prompt() -> NoReturn:  # Left to itself, OpenSSL asks on the terminal.
        raise TLSError(f"the key in {key} is encrypted; give its password")

    try:
        context.load_cert_chain(certificate, options.key, options.key_password or refuse_to_prompt)
    except TLSError:
        raise
    except OSError as error:
        raise TLSError(
            f"cannot load the client certificate {str(certificate)!r} with the key in {key}: "
            f"{error}. Both must be PEM and belong together, and the key's password must be right"
        ) from error
