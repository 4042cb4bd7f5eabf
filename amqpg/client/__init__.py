"""The client, from the socket up.

    url, tls, settings                  what a Connection was told
    dialling, handshake                 from an address to a socket that is logged in
    session, wire                       one TCP connection and its channels; they die once
    sockets, topology, replay           recovery: which sessions there are, and what to restore
    declarations                        requests that change the topology
    outgoing, copies                    from a publish's arguments to bytes
    publisher, sendqueue, preparation   from there to the wire
    confirms, confirmation              a publish's outcome
    transaction, rpc                    publishers with a wire of their own
    message, delivery                   what arrives, and how it is settled
    subscription, consumer, fetching    ways to receive; `failures` is for a handler that raises
    waiting, workers, telemetry         how callers wait, where user code runs, spans and metrics
    wiring, lifetime                    all that one Channel, or Connection, holds in this process
    channel, connection                 the public handles

Two rules keep it sound. Only the I/O hub changes this state, unless a docstring says "any
thread": a caller hands its work over in one step and then only waits, so killing it tears
nothing. And the I/O hub runs no user code, which includes log handlers: that goes to `workers`.
"""
