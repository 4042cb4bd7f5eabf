// What the console does to queues and connections. Each question gives the figures of that moment.

async function freshQueue(key) {
  await refresh();
  const queue = findQueue(key);
  if (!queue) throw new Error("The queue is gone.");
  return queue;
}

const readyIn = (queue) => `${counted(queue.ready, "ready message")} (${bytes(queue.ready_bytes)})`;

async function purgeQueue(key) {
  const queue = await freshQueue(key);
  return ask({
    title: `Purge ${quoted(queue.name)}?`,
    content: [
      `This deletes ${readyIn(queue)} for good, and any that arrive before you confirm.`,
      queue.unacked && `It leaves ${counted(queue.unacked, "unacked message")}.`,
    ],
    verb: "Purge",
    destroys: true,
    async act() {
      await api("DELETE", `queues/${key}/contents`);
      return `Purged ${quoted(queue.name)}.`;
    },
  });
}

async function deleteQueue(key) {
  const queue = await freshQueue(key), isEmpty = !queue.ready && !queue.unacked;
  return ask({
    title: `Delete ${quoted(queue.name)}?`,
    content: [
      `This deletes the queue and its bindings, with ${readyIn(queue)} and ${grouped(queue.unacked)} unacked, for good.`,
      queue.consumers && `It cancels ${counted(queue.consumers, "consumer")}.`,
    ],
    verb: "Delete",
    destroys: true,
    async act() {
      await api("DELETE", `queues/${key}`, { query: { "if-empty": isEmpty } });
      location.hash = "queues";
      return `Deleted ${quoted(queue.name)}.`;
    },
  });
}

function publishTo({ vhost, name }) {
  return ask({
    title: "Publish a message",
    content: [
      field("Exchange", "exchange", { placeholder: "The default exchange" }),
      field("Routing key", "key", { value: name }),
      field("Content type", "type", { placeholder: "application/json" }),
      field("Headers", "headers", { placeholder: '{"name": "value"}' }),
      field("Body", "body", { tag: "textarea" }),
    ],
    verb: "Publish",
    async act({ exchange, key, type, headers, body }) {
      const properties = { delivery_mode: 2, headers: jsonObject(headers, "The headers"), content_type: type || null };
      const { routed } = await api("POST", `exchanges/${pathOf(vhost, exchange || "amq.default")}/publish`, {
        body: { routing_key: key, properties, payload: body, payload_encoding: "string" },
      });
      if (!routed) throw new Error("No queue is bound for that exchange and routing key.");
      return "Published.";
    },
  });
}

const mayClose = (connection) => hasTag() || connection.user === figures.user.name;

async function closeConnection(id) {
  await refresh();
  const connection = figures.connections.find((each) => each.id === id);
  if (!connection) throw new Error("The connection has closed.");
  const owned = figures.queues.filter((queue) => queue.owner === id);
  const lost = total(owned, "ready") + total(owned, "unacked");
  return ask({
    title: `Close ${quoted(connection.client)}?`,
    content: [
      `This requeues ${counted(connection.unacked, "unacked message")}. The client may connect again.`,
      owned.length && `It deletes ${counted(owned.length, "exclusive queue")}, with ${counted(lost, "message")}.`,
    ],
    verb: "Close",
    destroys: true,
    async act() {
      const name = escaped(`${connection.peer} -> ${connection.local}`);
      await api("DELETE", `connections/${name}`, { headers: { "X-Reason": "Closed from the console" } });
      return "Closed the connection.";
    },
  });
}
