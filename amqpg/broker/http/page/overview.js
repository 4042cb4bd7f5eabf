// The whole broker: its totals and charts, and how to connect while nobody has.

const brokerCharts = new Charts($("rates"), $("depths"), "Messages in queues");

/** With placeholders for the login, since no password is known here. */
function amqpUrl(vhost) {
  const [{ scheme, host, port }] = figures.listeners;
  const reachable = ["", "0.0.0.0", "::"].includes(host) ? location.hostname : host.includes(":") ? `[${host}]` : host;
  return `${scheme}://USER:PASSWORD@${reachable}:${port}/${escaped(vhost)}`;
}

function showWelcome() {
  const { queues, connections, vhosts } = figures, url = amqpUrl(vhosts[0] ?? "/");
  $("welcome").hidden = queues.length + connections.length > 0;
  update(
    $("welcome"),
    element("h2", "", "Nothing has connected yet"),
    element("p", "", "Give this address to any AMQP 0-9-1 client. Unless you have set users, log in as guest, "
      + "with the password guest, from the broker's own machine."),
    element("pre", "", url),
    element("pre", "", [
      "import amqpg",
      "",
      `with amqpg.Connection("${url}") as connection:`,
      "    channel = connection.channel()",
      '    channel.declare_queue("jobs")',
      '    channel.publish("", "jobs", b"hello")',
    ].join("\n")),
  );
}

function showOverview() {
  const { messages, memory, disk, store, queues, connections } = figures;
  const mishaps = Object.values(figures.mishaps), sum = (key) => grouped(total(mishaps, key));
  showWelcome();
  update(
    $("tiles"),
    tile("Ready", grouped(messages.ready), `${bytes(total(queues, "ready_bytes"))} of bodies`),
    tile("Unacked", grouped(messages.unacked), counted(total(queues, "consumers"), "consumer")),
    tile("Queues", grouped(queues.length), `in ${counted(figures.vhosts.length, "vhost")}`),
    tile("Connections", grouped(connections.length), counted(total(connections, "channels"), "channel")),
    tile("Dropped", sum("dropped"), `${sum("unroutable")}\u00a0unroutable, ${sum("refused")}\u00a0refused`),
    tile("Memory", bytes(memory.used), `alarm at ${bytes(memory.limit)}`),
    disk.free === null
      ? tile("Disk", "None", "all is in memory")
      : tile("Disk", "bytes" in store ? bytes(store.bytes) : "–", `${bytes(disk.free)} free`),
  );
  brokerCharts.show(figures.history, messages);
  showList();
}
