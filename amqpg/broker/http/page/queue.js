// One queue's own view.

const DETAIL_ROWS = 100;

/** A card with a table, or with `none` while that has no rows. */
function listCard(id, title, columns, none) {
  const table = new Table(columns), note = element("p", "empty");
  return {
    node: Object.assign(element("section", "card", heading(title), table.node, note), { id }),
    show(rows) {
      table.show(rows.slice(0, DETAIL_ROWS));
      table.node.hidden = !rows.length;
      note.hidden = rows.length > 0 && rows.length <= DETAIL_ROWS;
      update(note, rows.length ? `And ${grouped(rows.length - DETAIL_ROWS)} more.` : none);
    },
  };
}

class QueueView {
  constructor(queue) {
    const [rates, depths] = [0, 1].map(() => element("figure", "card"));
    this.key = queue.key;
    this.title = element("h2", "title");
    this.features = element("p", "");
    this.actions = buttons();
    this.tiles = element("section", "tiles");
    this.charts = new Charts(rates, depths, "Messages in the queue");
    this.messages = element("div", "", !IS_CONSOLE && commandsFor(queue));
    this.settings = Object.assign(element("section", "card padded"), { id: "settings" });
    this.bindings = listCard("bindings", "Bindings", [text("Exchange", "source"), text("Type", "type"), text("Routing key", "routing_key")],
      "Only the default exchange leads here.");
    this.consumers = listCard("consumers", "Consumers", [text("Client", "client"), ...CONSUMER_COLUMNS], "It has no consumer.");
    this.holders = listCard("holders", "Who holds unacked messages", [
      text("Client", "client"), number("By a get or a cancelled consumer", "loose", "middling"), number("Unacked", "held"),
    ], "No connection that you may see holds any.");
    const rest = [
      element("section", "charts", rates, depths),
      element("div", "columns", this.settings, this.bindings.node),
      element("div", "columns", this.consumers.node, this.holders.node),
    ];
    this.nodes = [
      element("div", "heading", element("div", "", link("#queues", "← All queues"), this.title, this.features), this.actions),
      this.tiles,
      ...(queue.dead ? [this.messages, ...rest] : [...rest, this.messages]),
    ];
    this.hasActions = !IS_CONSOLE;
  }

  async offerActions(queue) {
    const { key } = queue, may = await api("GET", `console/rights/${key}`);
    update(
      this.actions,
      may.write && button("Publish", () => publishTo(queue)),
      // A purge would not free the keys that a subscriber's parked events hold, as a discard does.
      may.read && !queue.dead && button("Purge", () => purgeQueue(key), "danger"),
      may.configure && button("Delete", () => deleteQueue(key), "danger"),
    );
    this.messages.append(new MessagePanel(queue, may).node);
  }

  show(queue) {
    if (!this.hasActions) {
      this.hasActions = true;
      this.offerActions(queue).catch(() => { this.hasActions = false; }); // the next poll tries again
    }
    const { vhost, name, samples } = queue;
    update(this.title, named(name));
    update(this.features, element("span", "quiet", `in vhost ${quoted(vhost)} `), ...featuresOf(queue).filter(Boolean).map((f) => badge(...f)));
    update(
      this.tiles,
      tile("Ready", grouped(queue.ready), `${bytes(queue.ready_bytes)} of bodies`),
      tile("Oldest", queue.age === null ? "–" : duration(queue.age), "of those ready"),
      tile("Unacked", grouped(queue.unacked), counted(queue.consumers, "consumer")),
      tile("Redelivered", grouped(queue.redelivered), `of ${grouped(queue.delivered)} delivered`),
      tile("Expired", grouped(queue.expired), "since the start"),
      tile("Dead-lettered", grouped(queue.dead_lettered), "to another queue"),
      tile("Dropped", grouped(queue.dropped), "went nowhere"),
      tile("Refused", grouped(queue.refused), "for lack of room"),
    );
    const series = Object.fromEntries(Object.keys(samples[0]).map((key) => [key, samples.map((sample) => sample[key])]));
    this.charts.show({ ...series, age: series.uptime.map((uptime) => figures.uptime - uptime) }, queue);
    this.showSettings(queue);
    this.bindings.show(figures.bindings.filter((b) => b.vhost === vhost && b.destination === name && b.destination_type === "queue"));
    const consumers = figures.consumers.filter((c) => c.vhost === vhost && c.queue === name);
    this.consumers.show(consumers);
    this.holders.show(figures.connections.filter((c) => c.vhost === vhost && Object.hasOwn(c.unacked_by_queue, name)).map((c) => {
      const held = c.unacked_by_queue[name], own = consumers.filter((consumer) => consumer.connection === c.id);
      return { ...c, held, loose: Math.max(0, held - total(own, "unacked")) };
    }));
  }

  showSettings(queue) {
    const listed = (table) => (Object.keys(table).length ? facts(Object.entries(table)) : element("p", "quiet", "None."));
    const policies = [queue.policy, queue.operator_policy].filter(Boolean).map(quoted).join(" and ");
    const dead = findQueue(pathOf(queue.vhost, `${queue.name}.dead`));
    update(
      this.settings,
      element("h2", "", "Arguments"), listed(queue.arguments),
      element("h2", "", `Policy ${policies}`), listed(queue.policy_definition),
      dead && element("h2", "", "Dead queue"),
      dead && element("p", "", queueLink(dead.vhost, dead.name), ` holds ${counted(dead.ready, "message")}.`),
    );
  }
}

let queueView = null;

/** With no key, it shows nothing. */
function showQueue(key) {
  const queue = key && findQueue(key);
  if (!queue) {
    queueView = null;
    update($("detail"), key && element("p", "card padded", "There is no such queue.", link("#queues", "← All queues")));
    return;
  }
  if (queueView?.key !== key) {
    queueView = new QueueView(queue);
    $("detail").replaceChildren(...queueView.nodes);
  }
  queueView.show(queue);
}
