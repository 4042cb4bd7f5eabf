import tracemalloc

import pytest

from amqpg.codec.assembly import HUGE_BODY, Assembly
from amqpg.codec.frames import BODY, FrameParser, encode_content, encode_frame

FRAME_MAX = 131072


def assemble(assembly, size, stream, step):
    """Return what `add` gave for each body frame."""
    parser, results = FrameParser(FRAME_MAX), []
    assembly.begin(size)
    for at in range(0, len(stream), step):
        parser.feed(stream[at : at + step])
        while parser.advance():
            if parser.kind == BODY:
                results.append(assembly.add(parser))
    return results


@pytest.mark.parametrize("step", [50_001, 1 << 20])
def test_one_assembly_serves_bodies_of_every_size_in_turn(step):
    assembly = Assembly()
    for size in (1, HUGE_BODY, 5, FRAME_MAX - 8, FRAME_MAX - 7, HUGE_BODY + 1, HUGE_BODY - 1, 9):
        body = (bytes(range(251)) * (size // 251 + 1))[:size]
        *before, last = assemble(assembly, size, encode_content(1, b"", body, FRAME_MAX), step)
        assert set(before) <= {None}
        assert type(last) is bytes and last == body


def test_empty_frames_change_nothing():
    stream = b"".join(encode_frame(BODY, 1, piece) for piece in (b"", b"a", b"", b"b"))
    assert assemble(Assembly(), 2, stream, 3) == [None, None, None, b"ab"]


@pytest.mark.parametrize(("claimed", "sent"), [(HUGE_BODY, HUGE_BODY), (2**64 - 1, 1 << 22)])
def test_memory_is_about_what_has_arrived(claimed, sent):
    stream = encode_content(1, b"", bytes(sent), FRAME_MAX)
    tracemalloc.start()
    try:
        assemble(Assembly(), claimed, stream, 65536)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * sent
