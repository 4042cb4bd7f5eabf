import contextlib
import itertools
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.codec.frames import BODY, HEADER, FrameParser, encode_content, encode_frame
from amqpg.errors import DecodeError
from tests.codec.strategies import damaged, seeded

FRAME_MAX = 4096

frames = st.lists(st.tuples(st.sampled_from([1, 2, 3, 8]), st.integers(0, 65535), st.binary()))


def stream(frames):
    return b"".join(encode_frame(*frame) for frame in frames)


def parse(chunks, frame_max=FRAME_MAX):
    parser = FrameParser(frame_max)
    for chunk in chunks:
        parser.feed(chunk)
        while parser.advance():
            yield parser.kind, parser.channel, parser.payload


def split(draw, data):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)))))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def outcome(chunks):
    """The frames, followed by "bad" if the stream then failed."""
    found = []
    with contextlib.suppress(DecodeError):
        for frame in parse(chunks):
            found.append(frame)
        return found
    return [*found, "bad"]


@settings(seeded, max_examples=300)
@given(frames, st.data())
def test_any_split_gives_the_same_frames(frames, data):
    assert list(parse(split(data.draw, stream(frames)))) == frames


@seeded
@given(frames)
def test_a_frame_comes_out_with_its_last_byte(frames):
    parser = FrameParser(FRAME_MAX)
    for frame in frames:
        ready = []
        for byte in encode_frame(*frame):
            parser.feed(bytes([byte]))
            ready.append(parser.advance())
        assert ready == [False] * (len(ready) - 1) + [True]
        assert (parser.kind, parser.channel, parser.payload) == frame


@settings(seeded, max_examples=300)
@given(st.binary() | damaged(frames.map(stream)), st.data())
def test_bad_bytes_raise_only_our_error_however_they_are_split(noise, data):
    assert outcome(split(data.draw, noise)) == outcome([noise])


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"\x04" + bytes(6), "type 4"),
        (b"\x08" + bytes(7), "ends in 0x00"),
        (struct.pack(">BHI", BODY, 1, FRAME_MAX + 1), "over frame-max"),
        (struct.pack(">BHI", BODY, 1, 2**31), "over frame-max"),
        (struct.pack(">BHI", BODY, 1, 2**32 - 1), "over frame-max"),
    ],
)
def test_a_bad_frame_is_refused_as_soon_as_it_shows(data, fault):
    with pytest.raises(DecodeError, match=fault):
        list(parse([data]))


def test_a_trickle_does_not_copy_what_came_before():
    data = encode_frame(HEADER, 1, bytes(1_000_000))
    parser = FrameParser(len(data))
    parser.feed(data[:-1000])
    assert not parser.advance()
    tracemalloc.start()
    try:
        for _ in range(999):
            parser.feed(b"\x00")
            assert not parser.advance()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500_000
    parser.feed(data[-1:])
    assert parser.advance()
    assert parser.payload == bytes(1_000_000)


@pytest.mark.parametrize(
    ("size", "pieces"), [(0, []), (1, [1]), (4088, [4088]), (4089, [4088, 1]), (8176, [4088] * 2)]
)
def test_a_body_is_cut_to_frame_max(size, pieces):
    body = (bytes(range(251)) * 40)[:size]
    header, *rest = parse([encode_content(7, b"header", body, FRAME_MAX)])
    assert header == (HEADER, 7, b"header")
    assert [(kind, channel, len(data)) for kind, channel, data in rest] == [
        (BODY, 7, piece) for piece in pieces
    ]
    assert b"".join(data for _, _, data in rest) == body


@pytest.mark.parametrize("step", [1000, 40_001, 1_000_000])
def test_large_bodies_come_as_views(step):
    large = bytes(range(256)) * 200
    sent = [(BODY, large), (BODY, b"small"), (HEADER, large)]
    stream = b"".join(encode_frame(kind, 1, payload) for kind, payload in sent)
    parser, seen = FrameParser(131072), []
    for at in range(0, len(stream), step):
        parser.feed(stream[at : at + step])
        while parser.advance():
            seen.append((parser.payload, parser.views and b"".join(parser.views)))
    assert seen == [(b"", large), (b"small", None), (large, None)]
