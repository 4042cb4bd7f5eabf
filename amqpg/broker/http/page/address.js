// The view lives in the address, so that Reload, Back and a bookmark all bring it back.

/** `#queues?filter=a` is a list with its settings, and `#queue/%2F/jobs` one queue. */
function currentView() {
  const [place, query] = location.hash.slice(1).split("?");
  return { place: place || "queues", ...Object.fromEntries(new URLSearchParams(query)) };
}

/** Change the view's settings, with no new step in the history. Undefined removes one. */
function adjustView(changes) {
  const { place, ...settings } = { ...currentView(), ...changes };
  const query = String(new URLSearchParams(Object.entries(settings).filter(([, value]) => value !== undefined)));
  history.replaceState(null, "", `${location.origin}${location.pathname}#${place}${query && `?${query}`}`);
}

const queueLink = (vhost, name) => link(`#queue/${pathOf(vhost, name)}`, named(name));
