// Logging in, polling, and choosing what to show.

const POLL_MS = 2000;
let refreshes = 0, shownRefresh = 0;

function showState(name, colour, banner = "") {
  update($("state"), name);
  $("state").className = `badge ${colour}`;
  update($("banner"), banner);
  $("banner").hidden = !banner;
}

function showHealth() {
  const alarms = legible(Object.values(figures.alarms).join("; ")), refusal = figures.store_refusal;
  const paused = Object.keys(figures.alarms).length ? `Publishers are paused: ${alarms}.` : "";
  if (figures.store_failed) showState("Failing", "red", "Nothing can be written to disk. See the broker's log.");
  else if (refusal) showState("Store full", "red", `Persistent publishes are refused: ${legible(refusal)}. ${paused}`.trim());
  else if (paused) showState("Alarm", "red", paused);
  else showState("Running", "green");
  update($("about"), `${figures.version} · up ${duration(figures.uptime)}`);
}

function showView() {
  const { place } = currentView(), key = figures && place.startsWith("queue/") && place.slice("queue/".length);
  $("overview").hidden = !figures || Boolean(key);
  $("detail").hidden = !key;
  $("account").hidden = !figures?.user;
  update($("user"), figures?.user && named(figures.user.name));
  showQueue(key);
  if (figures && !key) showOverview();
  document.title = `${queueView ? `${legible(findQueue(key).name)} · ` : ""}amqpg ${document.body.dataset.mode}`;
}

function showLogin(refusal) {
  login.forget();
  figures = null;
  shownRefresh = ++refreshes; // an answer that is on its way belongs to the last login
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  showView();
  showState(refusal ? "Login refused" : "Logged out", refusal ? "red" : "quiet");
  Object.assign($("refusal"), { textContent: refusal ?? "", hidden: !refusal });
  $("login").hidden = false;
  $("login").elements.user.focus();
}

function showTrouble(error) {
  const isRefusal = [401, 403].includes(error.status);
  if (isRefusal && IS_CONSOLE) {
    const hint = error.message === "Login failed" ? " Check the name and the password. guest works only on the broker's own machine, with no proxy." : "";
    showLogin(`${legible(error.message)}.${hint}`);
  } else if (isRefusal) showState("Login refused", "red", "The broker refuses this login. Reload the page to log in again.");
  else showState("Unreachable", "red", `The broker does not answer.${figures ? " These figures are old." : ""}`);
}

async function refresh() {
  if (IS_CONSOLE && !login.token()) return;
  const turn = ++refreshes, answer = await loadFigures().catch((error) => error);
  if (turn < shownRefresh) return;
  shownRefresh = turn;
  document.body.classList.toggle("stale", answer instanceof Error);
  if (answer instanceof Error) return showTrouble(answer);
  $("login").hidden = true;
  takeFigures(answer);
  showHealth();
  showView();
}

async function poll() {
  try {
    if (!document.hidden || !figures) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  const { user, password } = $("login").elements;
  login.remember(user.value, password.value);
  password.value = "";
  refresh();
};
$("logout").onclick = () => {
  login.forget();
  location.reload(); // so that nothing of this user's stays in the page
};
$("links").hidden = IS_CONSOLE;
addEventListener("hashchange", () => {
  const before = queueView;
  showView();
  if (queueView && queueView !== before) scrollTo(0, 0);
});
showView();
if (IS_CONSOLE && !login.token()) showLogin();
poll();
