import pytest

from amqpg.broker.model.patterns import Pattern

UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


@pytest.mark.parametrize(
    "text",
    ["a{9999999}", "(a{999}){999}", "(?x)(a{99 9}) {999}", "(" * 40 + "a" + "+)" * 40, "(" * 5000],
    ids=lambda text: text[:20],
)
def test_a_pattern_that_would_take_long_to_compile_is_refused(text):
    with pytest.raises(ValueError, match=r"too many repeats|recursion"):
        Pattern(text)


def test_the_repeats_that_people_write_are_taken():
    name = ".".join(["01234567-89ab-cdef-0123-456789abcdef"] * 3)
    assert Pattern(rf"^{UUID}\.{UUID}\.{UUID}$").is_found_in(name)
    assert Pattern(r"^([\w-]+\.)+.{0,9999999}$").is_found_in(name)
    assert Pattern(r"a\{9999999\}|[{9999999}]").is_found_in(name)
