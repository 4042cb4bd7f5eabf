"""The page, as a test reads it and clicks on it."""

from tests.support.waiting import eventually

# Each is one round trip to the browser, where Selenium's own click takes several.
_CLICK = """
const [within, label] = arguments;
const found = [...document.querySelectorAll(`${within} :is(button, a)`)]
  .findLast((e) => e.textContent === label && e.checkVisibility() && !e.disabled);
if (!found) return false;
found.scrollIntoView({ block: "center" });
const { x, y, width, height } = found.getClientRects()[0];
return found.contains(document.elementFromPoint(x + width / 2, y + height / 2)) && !found.click();
"""
_FILL = """
const form = document.querySelector(arguments[0]);
if (!form?.checkVisibility()) return false;
for (const [name, value] of Object.entries(arguments[1])) {
  form.querySelector(`[name=${name}]`).value = value;
}
return true;
"""


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url, state="Running"):
        self.driver.get(url)
        self.shows("#state", state)

    def log_in(self, url, user="guest", password="guest", state="Running"):
        if url:
            self.open(url, "Logged out")
        self.fill("#login", user=user, password=password)
        self.click("Log in")
        self.shows("#state", state)

    def resize(self, width, height=1000):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def refresh(self):
        """What the next poll would do, without the wait."""
        self.run("return refresh()")

    def go(self, place):
        self.refresh()
        self.run(
            "return new Promise((done) => {"
            "  addEventListener('hashchange', () => done(), { once: true });"
            "  location.hash = arguments[0] })",
            place,
        )

    def texts(self, selector):
        """Of what is visible, without the marks that isolate a name's direction."""
        script = (
            "return [...document.querySelectorAll(arguments[0])].filter((e) => e.checkVisibility())"
            ".map((e) => e.textContent.replace(/[\\u2068\\u2069]/g, ''))"
        )
        return self.run(script, selector)

    def shows(self, selector, text):
        eventually(lambda: any(text in each for each in self.texts(selector)))

    def rows(self, within="#list"):
        script = (
            "const all = (selector) => [...document.querySelectorAll(arguments[0] + selector)];"
            "const heads = all(' th').map((e) => e.textContent);"
            "return all(' tbody tr').map((row) =>"
            "  Object.fromEntries(heads.map((head, at) => [head, row.cells[at].textContent])))"
        )
        return self.run(script, within)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def table(self, name):
        self.run(f"document.querySelector('#tab-{name}').click()")
        eventually(lambda: self.texts(f"#tab-{name}[aria-current]"))
        return self.rows()

    def click(self, label, within="body"):
        """As soon as it is there, and nothing covers it."""
        eventually(lambda: self.run(_CLICK, within, label))

    def fill(self, form="dialog", **values):
        eventually(lambda: self.run(_FILL, form, values))

    def confirm(self, verb, question=""):
        """Answer the dialog that asks this, and wait for all dialogs to close."""
        self.shows("dialog", question)
        self.click(verb, "dialog")
        eventually(lambda: not self.texts("dialog"))
