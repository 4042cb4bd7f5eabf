// The broker's latest figures, with what the page works out from them.

const SAMPLES = 60;

/** Null until the first answer. */
let figures = null;

const hasTag = (...tags) => [...tags, "administrator"].some((tag) => figures.user?.tags.includes(tag));
const findQueue = (key) => figures.queues.find((queue) => queue.key === key);
const setting = (queue, name) => queue.arguments[`x-${name}`] ?? queue.policy_definition[name];

function takeFigures(fresh) {
  for (const queue of fresh.queues) {
    queue.key = pathOf(queue.vhost, queue.name);
    queue.age = queue.oldest_at === null ? null : fresh.now - queue.oldest_at;
  }
  addMovement(fresh, figures?.uptime < fresh.uptime ? figures.queues : []);
  markDeadQueues(fresh);
  for (const connection of fresh.connections) {
    connection.key = connection.id;
    connection.client = connection.name ? `${connection.name} (${connection.peer})` : connection.peer;
  }
  const clients = new Map(fresh.connections.map(({ id, client }) => [id, client]));
  for (const consumer of fresh.consumers) {
    consumer.key = `${consumer.connection}/${consumer.channel}/${consumer.tag}`;
    consumer.client = clients.get(consumer.connection);
  }
  const types = new Map(fresh.exchanges.map(({ vhost, name, type }) => [pathOf(vhost, name), type]));
  for (const binding of fresh.bindings) binding.type = types.get(pathOf(binding.vhost, binding.source));
  figures = fresh;
}

/** Give each queue its rates and recent counts, from the polls before. */
function addMovement({ queues, uptime }, earlier) {
  const samplesOf = new Map(earlier.map(({ key, samples }) => [key, samples]));
  for (const queue of queues) {
    const { ready, unacked, published, delivered, acked } = queue, samples = samplesOf.get(queue.key) ?? [];
    const before = samples.at(-1);
    queue.samples = [...samples.slice(1 - SAMPLES), { uptime, ready, unacked, published, delivered, acked }];
    if (before) {
      queue.in = Math.max(0, published - before.published) / (uptime - before.uptime);
      queue.out = Math.max(0, delivered - before.delivered) / (uptime - before.uptime);
    }
  }
}

/** Its dead letters are work that has become due. */
const isDelayQueue = (queue) => setting(queue, "message-ttl") !== undefined && !queue.consumers;

/** A dead queue is named so, or else nobody consumes it and dead letters are routed to it. */
function markDeadQueues({ queues, bindings }) {
  const exchanges = new Set(), targets = new Set();
  for (const queue of queues) {
    const exchange = setting(queue, "dead-letter-exchange"), key = setting(queue, "dead-letter-routing-key");
    if (exchange === undefined || isDelayQueue(queue)) continue;
    if (exchange) exchanges.add(pathOf(queue.vhost, exchange));
    else if (key) targets.add(pathOf(queue.vhost, key));
  }
  for (const { vhost, source, destination, destination_type: kind } of exchanges.size ? bindings : []) {
    if (kind === "queue" && exchanges.has(pathOf(vhost, source))) targets.add(pathOf(vhost, destination));
  }
  for (const queue of queues) queue.dead = queue.name.endsWith(".dead") || (!queue.consumers && targets.has(queue.key));
}
