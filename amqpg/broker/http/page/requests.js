// Asking the broker. The console's login lasts as long as its browser tab.

const IS_CONSOLE = document.body.dataset.mode === "console";
const POLL_PATIENCE_MS = 10000;

class Refused extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

const login = {
  token: () => sessionStorage.getItem("amqpg-login"),
  forget: () => sessionStorage.removeItem("amqpg-login"),
  remember(user, password) {
    const utf8 = new TextEncoder().encode(`${user}:${password}`);
    sessionStorage.setItem("amqpg-login", btoa(String.fromCharCode(...utf8)));
  },
};

/** A name as part of a path. The broker sends a byte that is not UTF-8 as a lone surrogate. */
const escaped = (name) => [...name].map(
  (c) => (/\p{Cs}/u.test(c) ? `%${(c.charCodeAt(0) & 0xff).toString(16)}` : encodeURIComponent(c)),
).join("");
const pathOf = (...names) => names.map(escaped).join("/");

/** An integer that a double cannot hold stays as its digits. */
const exactly = (_, value, context) => (Math.abs(value) > Number.MAX_SAFE_INTEGER && context?.source) || value;

async function load(name, options, reviver) {
  // Not a relative address, which would inherit a login from the page's and be refused for it.
  const response = await fetch(new URL(name, location.origin + location.pathname), options);
  const text = await response.text();
  if (response.ok) return text ? JSON.parse(text, reviver) : null;
  const isOurs = response.headers.get("Content-Type")?.startsWith("application/json");
  throw new Refused(response.status, isOurs ? JSON.parse(text).reason : `The answer was ${response.status}.`);
}

/** Call the management API. The path goes in the query, where no proxy or browser tidies it. */
function api(method, path, { body, query, headers, signal, reviver } = {}) {
  return load(`console?${new URLSearchParams({ path, ...query })}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: { Authorization: `Basic ${login.token()}`, ...headers },
  }, reviver);
}

async function loadFigures() {
  const signal = AbortSignal.timeout(POLL_PATIENCE_MS);
  if (IS_CONSOLE) return api("GET", "console/figures", { signal });
  const [stats, history] = await Promise.all(["stats.json", "history.json"].map((name) => load(name, { signal })));
  return { ...stats, history };
}
