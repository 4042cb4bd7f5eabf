// Clients choose names and bodies, so nothing parses HTML: every string enters as a text node.

const $ = (id) => document.getElementById(id);

/** A child that is false or missing is left out. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const badge = (text, colour = "quiet") => element("span", `badge ${colour}`, legible(text));
const named = (name) => element("bdi", "", legible(name));
const link = (href, ...children) => Object.assign(element("a", "", ...children), { href });
const buttons = (...children) => element("div", "buttons", ...children);
const heading = (title, ...more) => element("div", "heading", element("h2", "", title), ...more);

const tile = (title, value, note) => element(
  "div", "card", element("span", "quiet", title), element("b", "", value), element("small", "quiet", note),
);

/** Names beside their values. */
const facts = (pairs) => element("dl", "", ...pairs.flatMap(([name, value]) => [
  element("dt", "", named(name)),
  element("dd", "", named(typeof value === "string" ? value : JSON.stringify(value))),
]));

/** Change only what differs, so that a selection or the focus outlasts a refresh. */
function update(parent, ...children) {
  const wanted = children.filter(Boolean), present = [...parent.childNodes];
  wanted.forEach((child, at) => {
    const node = typeof child === "string" ? new Text(child) : child, old = present[at];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  for (const old of present.slice(wanted.length)) old.remove();
}

/** Make these the children. Moving a node ends a selection in it, so the others move around it. */
function arrange(parent, nodes) {
  const inUse = (node) => node.contains(getSelection().anchorNode) || node.contains(document.activeElement);
  let next = parent.firstChild;
  const dropUntil = (stop) => {
    while (next !== stop) {
      const dropped = next;
      next = next.nextSibling;
      dropped.remove();
    }
  };
  for (const node of nodes) {
    if (node.parentNode === parent && inUse(node)) dropUntil(node);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  dropUntil(null);
}
