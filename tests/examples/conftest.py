import contextlib

import pytest

from tests.examples.running import Checkout


@pytest.fixture
def checkout(tmp_path):
    """Runs examples, and fails the test if they leave a file behind."""
    with contextlib.closing(Checkout(tmp_path)) as checkout:
        files = checkout.files()
        yield checkout
    assert checkout.files() == files
