"""The client, from the socket up.

    handshake, session, wire    one TCP connection and its channels; they die once
    sockets, topology, replay   recovery: which sessions there are, and what to restore on them
    publisher, subscription...  the work, which outlives sessions
    wiring, lifetime            all that one Channel, and one Connection, hold in this process
    channel, connection         the public handles

Two rules keep it sound. Only the I/O hub changes this state, unless a docstring says "any
thread": a caller hands its work over in one step and then only waits, so killing it tears
nothing. And the I/O hub runs no user code, which includes log handlers: that goes to `workers`.
"""
