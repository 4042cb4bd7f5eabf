import itertools
import ssl

import pytest
import trustme

from amqpg.net.tls import Cipher


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("localhost").configure_cert(serving)
    authority.configure_trust(trusting)
    return serving, trusting


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=lambda v: v.name)
def ends(request, contexts):
    serving, trusting = contexts
    trusting.maximum_version = request.param
    server, client = Cipher(serving, True, None), Cipher(trusting, False, "localhost")
    while not all([client.shake_hands(server.output()), server.shake_hands(client.output())]):
        pass
    return server, client


@pytest.mark.parametrize("step", [7, 1000, 16_400, 1_000_000])
def test_a_record_comes_out_with_its_last_byte_however_the_stream_is_cut(ends, step):
    server, client = ends
    texts, records = [bytes([n]) * size for n, size in enumerate([1, 16384, 5, 16383, 1, 1])], []
    for text in texts:
        client.encrypt(text)
        records.append(client.output())
    stream, record_ends, read = (
        b"".join(records),
        list(itertools.accumulate(map(len, records))),
        b"",
    )
    for at in range(0, len(stream), step):
        read += server.decrypt(stream[at : at + step])
        whole = sum(end <= at + step for end in record_ends)
        assert read == b"".join(texts[:whole])


def test_what_follows_a_close_notify_is_not_hoarded(ends):
    server, client = ends
    client.encrypt(b"last words")
    with pytest.raises(ssl.SSLWantReadError):
        client._session.unwrap()
    assert server.decrypt(client.output()) == b"last words"
    with pytest.raises(ConnectionResetError):
        server.decrypt(b"more")
