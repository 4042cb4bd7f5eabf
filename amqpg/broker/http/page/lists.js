// The overview's tabs: what each lists, and its sorting, filter and pages.

const PAGE_ROWS = 50;
const VHOST = text("Vhost", "vhost", "quiet middling");
const featuresOf = (queue) => [
  queue.dead && ["dead", queue.ready ? "red" : "quiet"],
  queue.type === "quorum" ? ["quorum", "blue"] : queue.durable && ["durable"],
  queue.exclusive && ["exclusive"], queue.auto_delete && ["auto-delete"],
];
const CONSUMER_COLUMNS = [
  text("Tag", "tag", "minor"),
  tags("Acks", "minor", (c) => [c.no_ack ? ["none", "amber"] : ["required"]]),
  number("Prefetch", "prefetch", "middling"), number("Unacked", "unacked"),
];

/** A list's rows are the figures of its name, unless it has `rows`. `alert` counts its troubles. */
const LISTS = {
  queues: {
    sort: "Ready",
    columns: [
      queueName("Queue", "name"), VHOST, tags("Features", "minor", featuresOf), number("Ready", "ready"),
      { title: "Trend", kind: "minor", value: (q) => q.ready - q.samples[0].ready, content: trend },
      number("Unacked", "unacked"), number("Oldest", "age", "middling", duration),
      number("Size", "ready_bytes", "minor", bytes), number("Consumers", "consumers", "middling"),
      number("In/s", "in", "minor", rate), number("Out/s", "out", "minor", rate),
    ],
  },
  dead: {
    title: "Dead queues",
    sort: "Parked",
    rows: () => figures.queues.filter((queue) => queue.dead),
    alert: (rows) => rows.filter((queue) => queue.ready).length,
    columns: [
      queueName("Queue", "name"), VHOST, number("Parked", "ready"), number("Oldest", "age", "", duration),
      number("Size", "ready_bytes", "middling", bytes), number("In/s", "in", "middling", rate),
    ],
  },
  consumers: { columns: [queueName("Queue", "queue"), VHOST, text("Client", "client"), ...CONSUMER_COLUMNS] },
  connections: {
    rows: () => figures.connections.map((c) => ({ ...c, age: figures.now - c.connected_at })),
    columns: [
      text("Client", "client", "name"), VHOST, text("User", "user", "middling"), text("Product", "product", "minor"),
      tags("State", "middling", (c) => [c.blocked ? ["blocked", "red"] : ["running", "green"], c.tls && ["TLS"]]),
      number("Open for", "age", "minor", duration), number("Channels", "channels", "minor"),
      number("Unacked", "unacked"), number("Unsent", "write_buffer", "minor", bytes),
      IS_CONSOLE && actions((c) => [mayClose(c) && button("Close", () => closeConnection(c.id), "danger")]),
    ].filter(Boolean),
  },
  bindings: {
    columns: [
      text("Exchange", "source"), VHOST, text("Type", "type", "minor"), text("Routing key", "routing_key"),
      text("Destination", "destination"), tags("Kind", "minor", (b) => [[b.destination_type]]),
    ],
  },
  alarms: {
    rows: alarmRows,
    alert: (rows) => rows.filter((alarm) => alarm.reason).length,
    size: () => 0,
    columns: [
      text("Alarm", "name"), tags("State", "", (a) => [a.reason ? ["raised", "red"] : ["clear", "green"]]),
      text("Reason", "reason"), text("Now", "now", "middling"), text("Raised", "limit", "middling"),
    ],
  },
  policies: {
    rows: () => figures.policies?.map((p) => ({ ...p, key: pathOf(p.vhost, p.name), rules: JSON.stringify(p.definition) })),
    add: () => hasTag("policymaker") && button("Add a policy", () => editPolicy()),
    columns: [
      text("Policy", "name"), VHOST, text("Pattern", "pattern"), text("Applies to", "apply-to", "minor"),
      text("Definition", "rules", "middling"), number("Priority", "priority", "minor"),
      actions((p) => (hasTag("policymaker")
        ? [button("Edit", () => editPolicy(p.key)), button("Delete", () => deletePolicy(p), "danger")]
        : [])),
    ],
  },
  users: {
    rows: () => figures.users?.map((user) => ({ ...user, key: user.name, where: user.vhosts.join(", ") })),
    add: () => button("Add a user", () => editUser()),
    columns: [
      text("User", "name"), tags("Tags", "", (user) => user.tags.map((tag) => [tag])), text("Vhosts", "where", "middling"),
      actions(({ name }) => [
        button("Edit", () => editUser(name)), button("Permissions", () => editPermissions(name)),
        button("Delete", () => deleteUser(name), "danger"),
      ]),
    ],
  },
};

function alarmRows() {
  const { memory, disk, alarms, store_refusal: refusal } = figures;
  const rows = { memory: { now: `${bytes(memory.used)} used`, limit: `above ${bytes(memory.limit)}` } };
  if (disk.free !== null) rows.disk = { now: `${bytes(disk.free)} free`, limit: `below ${bytes(disk.limit)}` };
  if (refusal) rows.store = { reason: refusal };
  for (const [name, reason] of Object.entries(alarms)) rows[name] = { ...rows[name], reason: reason || name };
  return Object.entries(rows).map(([name, row]) => ({ name, ...row }));
}

/** Undefined if the visitor may not see that list. */
const rowsOf = (name) => (LISTS[name].rows ? LISTS[name].rows() : figures[name]);
const titleOf = (name) => LISTS[name].title ?? name[0].toUpperCase() + name.slice(1);

function showTabs(current) {
  update($("tabs"), ...Object.entries(LISTS).map(([name, { alert, size }]) => {
    const rows = rowsOf(name);
    if (!rows) return null;
    const count = alert?.(rows) ? badge(grouped(alert(rows)), "red") : badge(grouped(size?.() ?? rows.length));
    const tab = link(`#${name}`, titleOf(name), count);
    return Object.assign(tab, { id: `tab-${name}`, ariaCurrent: name === current ? "page" : null });
  }));
}

function orderOf({ columns, sort }, view) {
  const column = columns.find((c) => c.value && c.title === (view.sort ?? sort)) ?? columns[0];
  return { column, ascending: view.order ? view.order === "up" : Boolean(column.isText) };
}

function changeList(changes) {
  adjustView({ page: undefined, ...changes });
  showList();
}

function sortBy(list, column) {
  const now = orderOf(list, currentView()), up = now.column === column ? !now.ascending : column.isText;
  changeList({ sort: column.title, order: up ? "up" : "down" });
}

function showList() {
  const view = currentView(), name = Object.hasOwn(LISTS, view.place) && rowsOf(view.place) ? view.place : "queues";
  const list = LISTS[name], { columns } = list, { column, ascending } = orderOf(list, view);
  const wanted = (view.filter ?? "").trim().toLowerCase();
  const found = rowsOf(name).filter((row) => columns.some((c) => c.isText && c.value(row).toLowerCase().includes(wanted)));
  const compare = column.isText ? collate : (a, b) => a - b, sign = ascending ? 1 : -1;
  found.sort((a, b) => sign * compare(column.value(a), column.value(b)) || collate(columns[0].value(a), columns[0].value(b)));

  // Only one page of rows is ever in the document, however many there are.
  const page = Math.max(1, Math.min(parseInt(view.page) || 1, Math.ceil(found.length / PAGE_ROWS)));
  const start = (page - 1) * PAGE_ROWS, shown = found.slice(start, start + PAGE_ROWS);
  list.table ??= new Table(columns, (clicked) => sortBy(list, clicked));
  list.table.show(shown);
  list.table.markSorted(column, ascending);
  arrange($("list"), [list.table.node]);
  showTabs(name);
  update($("add"), list.add?.());
  if ($("filter").value !== (view.filter ?? "")) $("filter").value = view.filter ?? "";

  const noun = titleOf(name).toLowerCase();
  $("empty").hidden = found.length > 0;
  update($("empty"), wanted ? `No ${noun} match.` : `There are no ${noun}.`);
  $("pager").hidden = found.length <= PAGE_ROWS;
  update($("range"), `${grouped(start + 1)}–${grouped(start + shown.length)} of ${grouped(found.length)}`);
  Object.assign($("previous"), { disabled: !start, onclick: () => changeList({ page: page - 1 }) });
  Object.assign($("next"), { disabled: start + PAGE_ROWS >= found.length, onclick: () => changeList({ page: page + 1 }) });
}

$("filter").oninput = () => changeList({ filter: $("filter").value || undefined });
