"""Nothing is cut off at any width, and all text stands out from its background."""

import pytest

pytestmark = pytest.mark.interop

LONG = "billing.invoices.europe-west.customer-notifications.high-priority.partition-0000"

# What the broker would answer with 1,200,000 messages in each queue.
DEEP = "for (const q of figures.queues) q.ready = q.unacked = 1200000; showView();"
CUT_OFF = """
return [...document.querySelectorAll("html, .scroll, td, .tiles b")]
  .filter((e) => e.checkVisibility() && e.scrollWidth > e.clientWidth).map((e) => e.textContent)
"""
FAINT = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
function luminance(...layers) {
  for (const colour of layers) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
const texts = [...document.querySelectorAll("body *")].filter(
  (e) => e.checkVisibility() && [...e.childNodes].some((n) => n instanceof Text && n.data.trim()));
return [texts.length, texts.filter((e) => {
  const style = getComputedStyle(e), back = luminance(...behind(e));
  const front = luminance(...behind(e), e instanceof SVGElement ? style.fill : style.color);
  return Math.max(front / back, back / front) < 4.5;
}).map((e) => e.textContent)];
"""


@pytest.fixture
def console(ours, page):
    broker, api = ours()
    for name in (f"{LONG}1", f"{LONG}2.dead"):
        api.declare(name, x_queue_type="quorum")
        api.publish(name, headers={"x-error": LONG})
    page.log_in(broker.management_url)
    return broker


def test_names_and_numbers_are_whole_on_a_phone_and_on_a_wide_screen(console, page):
    for width in (390, 1920):
        page.resize(width)
        page.go("queues")
        cells = "return [...document.querySelectorAll('td')].filter((e) => e.checkVisibility())"
        assert page.run(f"{DEEP} {cells}.map((e) => e.textContent)").count("1,200,000") == 4
        assert page.run(DEEP + CUT_OFF) == []
        page.go(f"queue/%2F/{LONG}2.dead")
        page.shows(".message", LONG)
        assert page.run(DEEP + CUT_OFF) == []


def test_contrast_in_light_and_dark(console, page):
    console.raise_alarm("maintenance")
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        for place in ("queues", "alarms", f"queue/%2F/{LONG}2.dead"):
            page.go(place)
            page.run("tell('Some were left.', 'amber')")
            looked_at, faint = page.run(FAINT)
            assert looked_at > 30
            assert faint == []
