// A queue's messages, grouped by error. They are read on request, so nothing moves under the reader.

const MESSAGE_ROWS = 20, GROUP_ROWS = 50, BODY_BYTES = 20000;
const NO_ERROR = "(no error recorded)";
const RETRY_QUEUE = /\.retry\.\d+$/;

const section = (title, content) => [element("h3", "", title), content];

class MessagePanel {
  /** `may` says what the user may do with the queue. */
  constructor(queue, may) {
    this.path = `queues/${queue.key}`;
    this.queue = queue;
    this.may = may;
    this.loads = 0;
    this.node = Object.assign(element("section", "card"), { id: "messages" });
    this.title = queue.dead ? "Parked messages" : "Messages";
    const note = may.read ? "Looking leaves them as they are." : "You may not read this queue.";
    this.node.append(heading(this.title, buttons(element("span", "quiet", note), may.read && button("Look", () => this.choose({ offset: 0 })))));
    if (may.read && (queue.dead || "offset" in currentView())) this.load().catch((error) => tell(explain(error), "red"));
  }

  choose(changes) {
    adjustView(changes);
    return this.load();
  }

  /** Grouping reads the whole queue, so a backlog of work is spared it. */
  async load() {
    const { error, offset: from } = currentView(), offset = Math.max(0, parseInt(from) || 0), turn = ++this.loads;
    const query = { count: MESSAGE_ROWS + 1, offset, truncate: BODY_BYTES, ...(error !== undefined && { error }) };
    const [errors, messages] = await Promise.all([
      this.queue.dead && api("GET", `${this.path}/errors`),
      api("GET", `${this.path}/messages`, { query, reviver: exactly }),
    ]);
    if (turn !== this.loads || !this.node.isConnected) return;
    if (!messages.length && (offset || error !== undefined)) return this.choose({ offset: 0, error: offset ? error : undefined });
    const all = errors.count && { count: errors.count, origins: [...new Set(errors.groups.flatMap((g) => g.origins))] };
    const shown = messages.slice(0, MESSAGE_ROWS);
    this.node.replaceChildren(...[
      heading(this.title, buttons(button("Look again", () => this.load()), ...(all ? this.actionsFor({ all: true }, all, " all") : []))),
      all && this.groupTable(errors.groups),
      error !== undefined && element("div", "pager", element("b", "", named(error || NO_ERROR)),
        button("Show all", () => this.choose({ error: undefined, offset: 0 }))),
      ...shown.map((message) => this.describe(message)),
      shown.length ? this.pager(offset, shown.length, messages.length > shown.length) : element("p", "empty", "No message is ready."),
    ].filter(Boolean));
  }

  pager(offset, size, hasMore) {
    const turn = (label, step, disabled) => Object.assign(button(label, () => this.choose({ offset: offset + step })), { disabled });
    return element(
      "div", "pager", element("span", "quiet", `${grouped(offset + 1)}–${grouped(offset + size)}, front first`),
      turn("Previous", -MESSAGE_ROWS, !offset), turn("Next", MESSAGE_ROWS, !hasMore),
    );
  }

  groupTable(groups) {
    const table = new Table([
      text("Error", "label", "name"), text("From", "from", "middling"),
      number("Latest", "last", "minor", moment), number("Messages", "count"),
      actions((group) => [
        button("Show", () => this.choose({ error: group.error, offset: 0 })),
        ...this.actionsFor({ error: group.error }, group),
      ]),
    ]);
    table.show(groups.slice(0, GROUP_ROWS).map((g) => ({ ...g, label: g.error || NO_ERROR, from: g.origins.join(", ") })));
    const rest = groups.length > GROUP_ROWS && element("p", "empty", `These are the ${GROUP_ROWS} largest groups.`);
    return element("div", "", table.node, rest);
  }

  describe(message) {
    const { headers: { "x-traceback": traceback, ...headers } = {}, ...properties } = message.properties;
    const { id, origin, payload, payload_bytes: size } = message;
    const route = { exchange: message.exchange || "(default)", routing_key: message.routing_key, redelivered: message.redelivered };
    const isParked = origin && (this.queue.dead || !RETRY_QUEUE.test(origin));
    const form = [message.payload_encoding === "base64" && "in base64", size > BODY_BYTES && `the first ${bytes(BODY_BYTES)}`];
    return element(
      "details", "message",
      element(
        "summary", "", element("span", "quiet", moment(message.arrived)), named(properties.message_id ?? message.routing_key),
        element("span", "quiet", bytes(size)), message.error && element("span", "red", named(String(headers["x-error"] ?? message.error))),
      ),
      element(
        "div", "padded",
        ...(traceback ? section("Traceback", element("pre", "", legibleLines(String(traceback)))) : []),
        ...section(["Body", ...form.filter(Boolean)].join(", "), element("pre", "", legibleLines(payload))),
        ...section("Properties", facts(Object.entries({ ...route, ...properties }))),
        ...(Object.keys(headers).length ? section("Headers", facts(Object.entries(headers))) : []),
        buttons(...this.actionsFor({ ids: [id] }, { count: 1, origins: isParked ? [origin] : [] })),
      ),
    );
  }

  /** The count goes along as a limit, so that what has arrived since is left alone. */
  actionsFor(selection, { count, origins }, suffix = "") {
    const what = counted(count, "message"), body = { ...selection, limit: count };
    const which = "error" in selection && `Their error is ${quoted(selection.error || NO_ERROR)}.`;
    const sendBack = () => ask({
      title: `Send ${what} back?`,
      content: [which, `Each returns to the queue in which it failed: ${origins.map(quoted).join(", ")}.`],
      verb: "Send back",
      act: () => this.carryOut("send-back", body, "Sent back"),
    });
    const discard = () => ask({
      title: `Discard ${what}?`,
      content: [which, `This deletes ${what} from ${quoted(this.queue.name)} for good.`],
      verb: "Discard",
      destroys: true,
      act: () => this.carryOut("discard", body, "Discarded"),
    });
    return [
      this.may.write && origins.length > 0 && button(`Send${suffix} back`, sendBack),
      button(`Discard${suffix}`, discard, "danger"),
    ];
  }

  async carryOut(action, body, deed) {
    const { done, left } = await api("POST", `${this.path}/${action}`, { body });
    const reasons = left.map(({ count, reason }) => `Left ${grouped(count)}, because ${legible(reason)}.`);
    const missing = body.limit - done - total(left, "count");
    if (missing) reasons.push(`${grouped(missing)} had gone, or a client holds them.`);
    tell([`${deed} ${counted(done, "message")}.`, ...reasons].join(" "), reasons.length ? "amber" : "green");
    this.load().catch((error) => tell(explain(error), "red"));
  }
}

/** What the read-only page shows in the panel's place. */
function commandsFor({ name, vhost, dead }) {
  const queue = shellWord(name), stem = name.endsWith(".dead") && name.slice(0, -".dead".length);
  const isSubscribers = stem && findQueue(pathOf(vhost, `${stem}.released`));
  const commands = isSubscribers
    ? [
      `amqpg-outbox dead list --queue ${shellWord(stem)}`,
      `amqpg-outbox dead replay --queue ${shellWord(stem)} --all`,
      `amqpg-outbox dead discard --queue ${shellWord(stem)} --all`,
    ]
    : [
      `amqpg consume ${queue} --peek`,
      dead && `amqpg move ${queue} ${stem ? shellWord(stem) : "QUEUE"}`,
      dead && `amqpg purge ${queue}`,
    ];
  return Object.assign(element(
    "section", "card padded", element("h2", "", dead ? "Parked messages" : "Messages"),
    element("p", "", "This page is read-only, and shows no message. To look at them"
      + `${dead ? ", send them back or discard them" : ""}, use the console on the management port, or:`),
    element("pre", "", [`export AMQP_URL=${shellWord(amqpUrl(vhost))}`, ...commands.filter(Boolean)].join("\n")),
  ), { id: "messages" });
}
