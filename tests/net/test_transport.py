import contextlib
import itertools
import socket
import sys

from amqpg.net.transport import Transport


def test_wherever_a_write_is_interrupted_the_next_goes_out_and_nothing_stays_pending():
    # Each round raises at the next place where a signal handler can run. Compiled code has none.
    def interrupt(frame, event, arg):
        in_transport = frame.f_code.co_filename.endswith("net/transport.py")
        if in_transport and event in ("call", "c_return") and next(places) == round:
            raise TimeoutError

    for round in itertools.count():
        places = itertools.count()
        ours, theirs = socket.socketpair()
        with contextlib.closing(Transport(ours)) as transport, theirs:
            with contextlib.suppress(TimeoutError):
                sys.setprofile(interrupt)
                transport.write_all([b"fir", b"st "])
            sys.setprofile(None)
            transport.write(b"second")
            theirs.settimeout(10)
            assert theirs.recv(100) in (b"second", b"first second"), round
            assert transport.pending == 0, round  # or it would send no more heartbeats
        if next(places) <= round:
            break
