import contextlib
import dataclasses
import inspect

import pika.frame
import pika.spec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpg.codec import fields, methods
from amqpg.codec.method import decode_method
from amqpg.errors import DecodeError, EncodeError
from tests.codec.strategies import METHODS, damaged, seeded, short_text, tables

ARGUMENTS = [
    (fields.Bit, st.booleans()),
    (fields.Octet, st.integers(0, 2**8 - 1)),
    (fields.Short, st.integers(0, 2**16 - 1)),
    (fields.Long, st.integers(0, 2**32 - 1)),
    (fields.LongLong, st.integers(0, 2**64 - 1)),
    (fields.ShortStr, short_text),
    (fields.LongStr, st.binary()),
    (fields.Table, tables),
]
PIKA_NAMES = {"global_": "global_qos", "no_wait": "nowait"}


def instances(cls):
    def strategy(field):
        return next(values for hint, values in ARGUMENTS if hint == field.type)

    return st.builds(cls, **{field.name: strategy(field) for field in dataclasses.fields(cls)})


def pika_class(cls):
    return pika.spec.methods[int.from_bytes(cls.ID, "big")]


def test_we_have_every_method_that_pika_has():
    ours = {cls.NAME.replace("-", ""): pika_class(cls) for cls in METHODS}
    theirs = {cls.NAME.lower(): cls for cls in pika.spec.methods.values()}
    assert ours.items() <= theirs.items()
    # The access class left the protocol with 0-8.
    assert theirs.keys() - ours.keys() <= {"access.request", "access.requestok"}


@pytest.mark.parametrize("cls", METHODS, ids=lambda cls: cls.NAME)
@settings(seeded, max_examples=15)
@given(st.data())
def test_a_method_survives_and_pika_writes_the_same_bytes(cls, data):
    method = data.draw(instances(cls))
    decoded = decode_method(method.encode())
    assert (type(decoded), vars(decoded)) == (cls, vars(method))

    # Arguments go by name, which shows two of one type that are swapped. Reserved ones have none.
    named = {PIKA_NAMES.get(name, name): value for name, value in vars(method).items()}
    reserved = [named.pop(name) for name in list(named) if name.startswith("reserved")]
    others = [name for name in inspect.signature(pika_class(cls)).parameters if name not in named]
    theirs = pika_class(cls)(**named, **dict(zip(others, reserved, strict=True)))
    assert method.frame(7) == pika.frame.Method(7, theirs).marshal()


@settings(seeded, max_examples=500)
@given(
    st.binary()
    | st.builds(lambda cls, noise: cls.ID + noise, st.sampled_from(METHODS), st.binary())
    | damaged(st.sampled_from(METHODS).flatmap(instances).map(lambda method: method.encode()))
)
def test_bad_bytes_raise_only_our_error(payload):
    with contextlib.suppress(DecodeError):
        method = decode_method(payload)
        assert repr(decode_method(method.encode())) == repr(method)


@pytest.mark.parametrize("cls", METHODS, ids=lambda cls: cls.NAME)
def test_a_method_must_have_exactly_its_bytes(cls):
    payload = cls().encode()
    for wrong in [payload + b"\x00", *(payload[:size] for size in range(len(payload)))]:
        with pytest.raises(DecodeError):
            decode_method(wrong)


@pytest.mark.parametrize(
    ("method", "field"),
    [
        (methods.BasicPublish(routing_key="k" * 300), "routing_key"),
        (methods.BasicPublish(routing_key="é" * 128), "routing_key"),
        (methods.BasicPublish(exchange=None), "exchange"),
        (methods.BasicQos(prefetch_count=65536), "prefetch_count"),
        (methods.BasicAck(delivery_tag=-1), "delivery_tag"),
        (methods.BasicAck(delivery_tag="1"), "delivery_tag"),
        (methods.QueueDeclare(arguments={"x-mine": {1}}), r"arguments\['x-mine'\]"),
        (methods.QueueDeclare(arguments=[]), "arguments"),
    ],
)
def test_an_error_names_the_argument(method, field):
    with pytest.raises(EncodeError, match=f"^{field} "):
        method.encode()


def test_no_repr_shows_a_secret():
    for method in [
        methods.ConnectionStartOk(response=b"hunter2"),
        methods.ConnectionSecureOk(response=b"hunter2"),
        methods.ConnectionUpdateSecret(new_secret=b"hunter2"),
    ]:
        assert "hunter2" not in repr(method)
