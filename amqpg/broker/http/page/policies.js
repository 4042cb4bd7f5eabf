// Editing policies.

const POLICY_TARGETS = ["queues", "classic_queues", "quorum_queues", "exchanges", "all"];
const DROPPING_KEYS = ["message-ttl", "max-length", "max-length-bytes", "expires"];

async function editPolicy(path) {
  const old = path && await api("GET", `policies/${path}`);
  const policy = old || { name: "", pattern: "", "apply-to": "queues", priority: 0, definition: {} };
  return ask({
    title: old ? `Policy ${quoted(old.name)}` : "Add a policy",
    content: [
      !old && field("Name", "name", { required: true }),
      !old && field("Vhost", "vhost", { choices: figures.vhosts }),
      field("Pattern", "pattern", { value: policy.pattern, required: true, placeholder: "^jobs\\." }),
      field("Applies to", "target", { choices: POLICY_TARGETS, value: policy["apply-to"] }),
      field("Priority", "priority", { type: "number", value: policy.priority }),
      field("Definition", "definition", {
        tag: "textarea",
        value: old ? JSON.stringify(policy.definition, null, 2) : "",
        placeholder: '{"max-length": 100000, "overflow": "reject-publish"}',
      }),
    ],
    verb: "Save",
    async act({ name = old.name, vhost = old.vhost, pattern, target, priority, definition }) {
      const key = pathOf(vhost, name);
      if (!old && figures.policies.some((each) => pathOf(each.vhost, each.name) === key)) {
        throw new Error("A policy has that name. Edit it, or choose another.");
      }
      const body = { pattern, "apply-to": target, priority: +priority, definition: jsonObject(definition, "The definition") };
      if (!await acceptsLosses(vhost, body)) return false;
      await api("PUT", `policies/${key}`, { body });
      return `Saved the policy ${quoted(name)}.`;
    },
  });
}

/** A limit applies at once to the messages that wait. */
async function acceptsLosses(vhost, policy) {
  const limits = DROPPING_KEYS.filter((key) => key in policy.definition);
  if (!limits.length || policy["apply-to"] === "exchanges") return true;
  const matching = await api("GET", `console/matches/${escaped(vhost)}`, { query: { pattern: policy.pattern } });
  return !matching.ready || ask({
    title: "Apply limits to messages that wait?",
    content: [
      `The pattern matches ${counted(matching.queues, "queue")}, with ${readyIn(matching)}.`,
      `Those beyond ${limits.join(" or ")} may be dropped or dead-lettered at once.`,
    ],
    verb: "Apply",
    destroys: true,
  });
}

function deletePolicy({ vhost, name }) {
  const governed = figures.queues.filter((queue) => queue.vhost === vhost && queue.policy === name);
  return ask({
    title: `Delete the policy ${quoted(name)}?`,
    content: [`It governs ${counted(governed.length, "queue")}. Another policy that matches them then applies.`],
    verb: "Delete",
    destroys: true,
    async act() {
      await api("DELETE", `policies/${pathOf(vhost, name)}`);
      return `Deleted the policy ${quoted(name)}.`;
    },
  });
}
