// Buttons that act, the questions that they ask first, and the word on how it went.

const OUTCOME_MS = 8000;
let outcomeTimer;

/** Bad news stays until it is clicked away. */
function tell(message, colour = "green") {
  clearTimeout(outcomeTimer);
  update($("outcome"), element("p", `notice ${colour}`, message));
  if (colour === "green") outcomeTimer = setTimeout(() => update($("outcome")), OUTCOME_MS);
}
$("outcome").onclick = () => getSelection().isCollapsed && update($("outcome"));

const explain = (error) => (
  error instanceof TypeError ? "The broker did not answer. Look whether this took effect." : legible(error.message)
);

/** A refresh keeps an unchanged button, so `act` must look up whatever may change. */
function button(label, act, className = "") {
  const node = Object.assign(element("button", `button ${className}`, label), { type: "button" });
  let busy = false;
  node.onclick = async () => {
    if (busy) return;
    busy = true;
    try {
      await act();
    } catch (error) {
      tell(explain(error), "red");
    } finally {
      busy = false;
    }
  };
  return node;
}

/** `properties` are the control's, but for `tag`, and for the `choices` of a select. */
function field(label, name, { tag = "input", choices, hint, ...properties } = {}) {
  const control = element(choices ? "select" : tag, "", ...(choices ?? []).map((c) => new Option(legible(c), c)));
  Object.assign(control, { name, spellcheck: false, autocomplete: "off", ...properties });
  return element("label", "", label, control, hint && element("small", "quiet", hint));
}

function jsonObject(source, what) {
  try {
    const value = JSON.parse(source.trim() || "{}");
    if (value?.constructor === Object) return value;
  } catch (error) {
    throw new Error(`${what} must be JSON: ${error.message}`);
  }
  throw new Error(`${what} must be a JSON object, in braces.`);
}

/** Show a dialog, and resolve to whether it was carried out.
 *
 * `act` gets the fields' values, and returns what to tell, or false to keep the dialog open.
 * If it fails the dialog stays too, with the reason and with all that was typed.
 */
function ask({ title, content, verb, destroys, act = () => "" }) {
  const problem = Object.assign(element("p", "notice red"), { hidden: true, role: "alert" });
  const go = element("button", `button primary ${destroys ? "danger" : ""}`, verb);
  const cancel = button("Cancel", () => dialog.close());
  const parts = content.map((part) => (typeof part === "string" ? part && element("p", "", part) : part));
  const form = element("form", "", element("h2", "", title), ...parts, problem, buttons(cancel, go));
  const dialog = Object.assign(element("dialog", "card", form), { ariaLabel: title });
  dialog.oncancel = (event) => go.disabled && event.preventDefault();
  form.onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = cancel.disabled = true;
    try {
      const outcome = await act(Object.fromEntries(new FormData(form)));
      if (outcome) tell(outcome);
      if (outcome !== false) dialog.close("done");
    } catch (error) {
      Object.assign(problem, { hidden: false, textContent: explain(error) });
    } finally {
      go.disabled = cancel.disabled = false;
      refresh();
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "done");
    };
  });
}
