"use strict";
// Clients choose names, so nothing here parses HTML: every string enters the page as a text node.

const POLL_MS = 2000, PAGE_ROWS = 50, TREND_POINTS = 30;
const $ = (id) => document.getElementById(id);

// Text

const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const rate = (n) => (n > 0 && n < 10 ? n.toFixed(1) : grouped(n));

/** Spell out what is invisible or would reorder its neighbours. */
const legible = (text) => text.replace(/\p{C}/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(n || 1) / 10)), value = n / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= s) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const badge = (text, colour = "quiet") => element("span", `badge ${colour}`, text);
const path = (points) => "M" + points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L");

// Charts

class Chart {
  constructor(id, format) {
    this.svg = $(id).querySelector("svg");
    this.legend = $(id).querySelector(".legend");
    this.format = format;
    this.pointer = null;
    this.show([], []);
    this.svg.onpointermove = (event) => this.point(event.clientX - this.svg.getBoundingClientRect().x);
    this.svg.onpointerleave = () => this.point(null);
    new ResizeObserver(() => this.draw()).observe(this.svg);
  }

  /** `ages` in seconds, oldest first; each series is [name, colour, values]. */
  show(ages, series) {
    this.ages = ages;
    this.series = series;
    this.draw();
  }

  point(x) {
    this.pointer = x;
    this.draw();
  }

  draw() {
    const { ages, series } = this, { width, height } = this.svg.getBoundingClientRect();
    const left = 40, right = width - 4, top = 18, bottom = height - 24;
    const span = Math.max(60, ages[0] - ages.at(-1) || 0);
    const tick = [15, 30, 60, 120].find((seconds) => (seconds / span) * (right - left) > 80) ?? 300;
    const most = Math.max(4, ...series.flatMap(([, , values]) => values));
    const decade = 10 ** Math.floor(Math.log10(most / 4));
    const step = decade * [1, 2, 5, 10].find((n) => n * decade * 4 >= most);
    const steps = Math.ceil(most / step);
    const x = (age) => right - ((age - ages.at(-1)) / span) * (right - left);
    const y = (value) => bottom - (value / (step * steps)) * (bottom - top);

    const parts = [];
    for (let n = 0; n <= steps; n++) {
      const at = Math.round(y(n * step)) + 0.5;
      parts.push(shape("line", { x1: left, x2: right, y1: at, y2: at }));
      parts.push(shape("text", { x: left - 8, y: at + 4, "text-anchor": "end" }, compact(n * step)));
    }
    for (let age = 0; age <= span; age += tick) {
      const label = !age ? "now" : age % 60 ? `−${age} s` : `−${age / 60} min`;
      const at = right - (age / span) * (right - left);
      parts.push(shape("text", { x: at, y: height - 6, "text-anchor": age ? "middle" : "end" }, label));
    }
    for (const [order, [, colour, values]] of ages.length ? series.entries() : []) {
      const d = path(values.map((value, at) => [x(ages[at]), y(value)]));
      if (!order) parts.push(shape("path", { class: `area ${colour}`, d: `${d}V${bottom}H${x(ages[0])}Z` }));
      parts.push(shape("path", { class: `curve ${colour}`, d }));
    }
    let chosen = ages.length - 1;
    if (this.pointer !== null && ages.length) {
      const distances = ages.map((age) => Math.abs(x(age) - this.pointer));
      chosen = distances.indexOf(Math.min(...distances));
      const at = x(ages[chosen]);
      parts.push(shape("line", { class: "cursor", x1: at, x2: at, y1: top, y2: bottom }));
    }
    this.svg.replaceChildren(...parts);
    this.legend.replaceChildren(...series.map(([name, colour, values]) => element(
      "span", "quiet", element("i", colour), name, element("b", "", this.format(values[chosen] ?? 0)),
    )));
  }
}

const rates = new Chart("rates", rate), depths = new Chart("depths", grouped);

function showCharts(history, now) {
  const { age } = history;
  // A sum over queues falls when one is deleted.
  const perSecond = (counts) => counts.slice(1).map(
    (count, at) => Math.max(0, count - counts[at]) / Math.max(0.001, age[at] - age[at + 1]),
  );
  rates.show(age.slice(1), [
    ["Published", "blue", perSecond(history.published)],
    ["Delivered", "amber", perSecond(history.delivered)],
    ["Acked", "green", perSecond(history.acked)],
  ]);
  depths.show([...age, 0], [
    ["Ready", "blue", [...history.ready, now.ready]],
    ["Unacked", "amber", [...history.unacked, now.unacked]],
  ]);
}

function trend({ depths }) {
  const most = Math.max(...depths), least = Math.min(...depths);
  const y = (depth) => (most > least ? 18 - (16 * (depth - least)) / (most - least) : most ? 10 : 18);
  const points = depths.map((depth, at) => [1 + (78 * at) / (depths.length - 1), y(depth)]);
  const curve = { class: `curve ${most > least ? "blue" : "quiet"}`, opacity: most > least ? 1 : 0.35 };
  return shape("svg", {}, ...(depths.length > 1 ? [shape("path", { ...curve, d: path(points) })] : []));
}

// Tables. A column sorts by `value`, and shows `content` or else that value.

const text = (title, key, kind = "") => ({ title, kind, value: (row) => row[key] ?? "", isText: true });
const number = (title, key, format = grouped) => ({
  title,
  kind: "number",
  value: (row) => row[key] ?? -1,
  content: (row) => element("span", row[key] ? "" : "quiet", row[key] == null ? "–" : format(row[key])),
});
const tags = (title, list) => ({
  title,
  kind: "tags",
  isText: true,
  value: (row) => list(row).filter(Boolean).map(([name]) => name).join(" "),
  content: (row) => element("span", "", ...list(row).filter(Boolean).map((tag) => badge(...tag))),
});
const vhost = text("Vhost", "vhost", "quiet");

const TABLES = {
  queues: [
    text("Queue", "name", "name"), vhost,
    tags("Features", (q) => [
      q.type === "quorum" ? ["quorum", "blue"] : q.durable && ["durable"],
      q.exclusive && ["exclusive"], q.auto_delete && ["auto-delete"],
    ]),
    number("Ready", "ready"),
    { title: "Trend", kind: "", value: (q) => q.depths.at(-1) - q.depths[0], content: trend },
    number("Unacked", "unacked"), number("Size", "ready_bytes", bytes),
    number("Consumers", "consumers"), number("In/s", "in", rate), number("Out/s", "out", rate),
  ],
  consumers: [
    text("Queue", "queue", "name"), vhost, text("Client", "client", "wide"),
    text("Tag", "tag", "wide"),
    tags("Acks", (c) => [c.no_ack ? ["none", "amber"] : ["required"]]),
    number("Prefetch", "prefetch"), number("Unacked", "unacked"),
  ],
  connections: [
    text("Name", "name", "name"), vhost, text("Address", "peer", "wide"),
    text("User", "user"), text("Product", "product"),
    tags("State", (c) => [c.blocked ? ["blocked", "red"] : ["running", "green"], c.tls && ["TLS"]]),
    number("Channels", "channels"), number("Unsent", "write_buffer", bytes),
  ],
  bindings: [
    text("Exchange", "source", "name"), vhost, text("Type", "type"),
    text("Routing key", "routing_key", "wide"), text("Destination", "destination", "name"),
    tags("Kind", (b) => [[b.destination_type]]),
  ],
  alarms: [
    text("Alarm", "name", "name"),
    tags("State", (a) => [a.reason === undefined ? ["clear", "green"] : ["raised", "red"]]),
    text("Reason", "reason"), text("Now", "now"), text("Raised", "limit"),
  ],
};
const FIRST_SORT = { queues: 3 };

const view = { table: "queues", column: 3, page: 0 };
let rows = null;

function rowsOf(stats) {
  const clients = new Map(stats.connections.map((c) => [c.id, c.name || c.peer]));
  const types = new Map(stats.exchanges.map((e) => [JSON.stringify([e.vhost, e.name]), e.type]));
  const { memory, disk } = stats;
  const alarms = { memory: { now: `${bytes(memory.used)} used`, limit: `above ${bytes(memory.limit)}` } };
  if (disk.free !== null) alarms.disk = { now: `${bytes(disk.free)} free`, limit: `below ${bytes(disk.limit)}` };
  return {
    queues: stats.queues,
    consumers: stats.consumers.map((c) => ({ ...c, client: clients.get(c.connection) })),
    connections: stats.connections,
    bindings: stats.bindings.map((b) => ({ ...b, type: types.get(JSON.stringify([b.vhost, b.source])) })),
    alarms: Object.keys({ ...alarms, ...stats.alarms }).map(
      (name) => ({ name, reason: stats.alarms[name], ...alarms[name] }),
    ),
  };
}

function cell(column, row) {
  if (column.content) return element("td", column.kind, column.content(row));
  const node = element("td", column.kind, legible(column.value(row)));
  node.title = node.textContent;
  return node;
}

const collate = new Intl.Collator("en", { numeric: true }).compare;

function showTable() {
  const columns = TABLES[view.table], sorted = columns[view.column];
  const wanted = $("filter").value.trim().toLowerCase();
  const found = (rows?.[view.table] ?? []).filter(
    (row) => columns.some((c) => c.isText && c.value(row).toLowerCase().includes(wanted)),
  );
  const compare = sorted.isText ? collate : (a, b) => a - b, sign = view.ascending ? 1 : -1;
  found.sort((a, b) => sign * compare(sorted.value(a), sorted.value(b))
    || collate(columns[0].value(a), columns[0].value(b)));

  // Only one page of rows is ever in the document, however many there are.
  view.page = Math.max(0, Math.min(view.page, Math.ceil(found.length / PAGE_ROWS) - 1));
  const start = view.page * PAGE_ROWS, shown = found.slice(start, start + PAGE_ROWS);
  $("rows").replaceChildren(...shown.map((row) => element("tr", "", ...columns.map((c) => cell(c, row)))));
  [...$("heads").children].forEach((head, at) => {
    head.ariaSort = at !== view.column ? null : view.ascending ? "ascending" : "descending";
  });
  $("empty").hidden = !rows || found.length > 0;
  $("empty").textContent = wanted ? `No ${view.table} match.` : `There are no ${view.table}.`;
  $("pager").hidden = found.length <= PAGE_ROWS;
  $("range").textContent = `${grouped(start + 1)}–${grouped(start + shown.length)} of ${grouped(found.length)}`;
  $("previous").disabled = !start;
  $("next").disabled = start + PAGE_ROWS >= found.length;
}

function sortBy(column, ascending = Boolean(TABLES[view.table][column].isText)) {
  Object.assign(view, { column, ascending, page: 0 });
  showTable();
}

function openTable(name) {
  view.table = name;
  for (const tab of $("tabs").children) tab.ariaSelected = String(tab.id === `tab-${name}`);
  $("heads").replaceChildren(...TABLES[name].map((column, at) => {
    const button = element("button", "", column.title);
    button.onclick = () => sortBy(at, at === view.column ? !view.ascending : undefined);
    return element("th", column.kind, button);
  }));
  sortBy(FIRST_SORT[name] ?? 0);
}

// The page

let earlier = { uptime: Infinity, queues: new Map() };

/** Give each queue its rates and recent depths, from the polls before. */
function addMovement(stats) {
  const seconds = stats.uptime - earlier.uptime, queues = new Map();
  for (const queue of stats.queues) {
    const key = JSON.stringify([queue.vhost, queue.name]), before = seconds > 0 && earlier.queues.get(key);
    queue.depths = [...(before ? before.depths : []), queue.ready].slice(-TREND_POINTS);
    if (before) {
      queue.in = Math.max(0, queue.published - before.published) / seconds;
      queue.out = Math.max(0, queue.delivered - before.delivered) / seconds;
    }
    queues.set(key, queue);
  }
  earlier = { uptime: stats.uptime, queues };
}

function showState(name, colour, banner = "") {
  $("state").textContent = name;
  $("state").className = `badge ${colour}`;
  $("banner").textContent = banner;
  $("banner").hidden = !banner;
}

function showSummary(stats) {
  const { messages, memory, disk, store, queues, connections } = stats;
  const total = (list, key) => list.reduce((sum, row) => sum + row[key], 0);
  const count = (n, noun) => `${grouped(n)} ${noun}${n === 1 ? "" : "s"}`;
  const tiles = [
    ["Ready", grouped(messages.ready), `${bytes(total(queues, "ready_bytes"))} of bodies`],
    ["Unacked", grouped(messages.unacked), count(stats.consumers.length, "consumer")],
    ["Queues", grouped(queues.length), `in ${count(stats.vhosts.length, "vhost")}`],
    ["Connections", grouped(connections.length), count(total(connections, "channels"), "channel")],
    ["Memory", bytes(memory.used), `alarm at ${bytes(memory.limit)}`],
    disk.free === null
      ? ["Disk", "None", "all is in memory"]
      : ["Disk", "bytes" in store ? bytes(store.bytes) : "–", `${bytes(disk.free)} free`],
  ];
  $("tiles").replaceChildren(...tiles.map(([title, value, note]) => element(
    "div", "card", element("span", "quiet", title), element("b", "", value), element("small", "quiet", note),
  )));
  $("about").textContent = `${stats.version} · up ${duration(stats.uptime)}`;

  const reasons = Object.values(stats.alarms);
  if (stats.store_failed) showState("Failing", "red", "Nothing can be written to disk. See the broker's log.");
  else if (reasons.length) showState("Alarm", "red", `Publishers are paused: ${legible(reasons.join("; "))}.`);
  else showState("Running", "green");
  for (const name of Object.keys(TABLES)) {
    const size = name === "alarms" ? reasons.length : rows[name].length;
    $(`tab-${name}`).lastChild.replaceWith(badge(grouped(size), name === "alarms" && size ? "red" : "quiet"));
  }
}

async function load(name) {
  // Not a relative address, which would inherit a login from the page's and be refused for it.
  const address = new URL(name, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

async function refresh() {
  let stats, history;
  try {
    [stats, history] = await Promise.all([load("stats.json"), load("history.json")]);
  } catch {
    showState("Unreachable", "red", "The broker does not answer. These figures are old.");
  }
  document.body.classList.toggle("stale", !stats);
  if (!stats) return;
  addMovement(stats);
  rows = rowsOf(stats);
  showSummary(stats);
  showCharts(history, stats.messages);
  // Redrawing would take a name from under someone who is copying it.
  if (getSelection().isCollapsed || !$("rows").contains(getSelection().anchorNode)) showTable();
}

async function poll() {
  try {
    if (!document.hidden || !rows) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

for (const name of Object.keys(TABLES)) {
  const tab = element("button", "", name[0].toUpperCase() + name.slice(1), badge("–"));
  Object.assign(tab, { id: `tab-${name}`, role: "tab", onclick: () => openTable(name) });
  $("tabs").append(tab);
}
$("filter").oninput = () => { view.page = 0; showTable(); };
$("previous").onclick = () => { view.page--; showTable(); };
$("next").onclick = () => { view.page++; showTable(); };
openTable("queues");
poll();
