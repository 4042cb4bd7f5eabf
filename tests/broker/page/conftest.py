"""The page in Chromium. All these tests share one browser."""

import pytest

from tests.broker.page.driving import Page
from tests.support.browser import chromium
from tests.support.management import API


@pytest.fixture(scope="package")
def driver():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(driver):
    page = Page(driver)
    page.resize(1360)
    yield page
    driver.get("about:blank")
    # Refused requests are logged too. A script's error or a breach of the policy is a bug.
    log = driver.get_log("browser")
    assert [line for line in log if line["level"] == "SEVERE" and line["source"] != "network"] == []


@pytest.fixture
def ours(start):
    """`ours(**options)` is a broker with both ports, and its API."""

    def ours(*arguments, **options):
        broker = start(*arguments, management_port=0, status_port=0, **options)
        return broker, API(broker.management_url)

    return ours
