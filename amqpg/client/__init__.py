"""The client. Each line imports only from the lines below it; see docs/architecture.md.

    connection, channel               the public handles
    connection_state, channel_state   what each owns in this process, and how it closes
    declarations, rpc, transaction    topology requests, calls and transactions
    consuming/                        ways to receive, and what follows when a handler raises
    channel_context                   the services that the parts of one channel share
    publishing/                       from a publish's arguments to its outcome
    recovery/                         reconnecting, restoring, and what a connection's parts share
    wire/                             one TCP connection and its channels, which die once
    settings, url, tls, message, telemetry, closing, children, waiting

Two rules keep it sound. Only the I/O hub changes this state, unless a docstring says "any
thread": a caller hands its work over in one step and then only waits, so killing it tears
nothing. And the I/O hub runs no user code, which includes log handlers: `net.workers` does.
"""
