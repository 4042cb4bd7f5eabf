// Counts over time, drawn in SVG.

const path = (points) => "M" + points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L");

class Chart {
  constructor(figure, title, format) {
    this.svg = shape("svg", { role: "img", "aria-label": `${title}, over time` });
    this.legend = element("span", "legend");
    figure.append(element("figcaption", "", element("h2", "", title), this.legend), this.svg);
    this.format = format;
    this.pointer = null;
    this.show([], []);
    this.svg.onpointermove = (event) => this.point(event.clientX - this.svg.getBoundingClientRect().x);
    this.svg.onpointerleave = () => this.point(null);
    new ResizeObserver(() => this.draw()).observe(this.svg);
  }

  /** `ages` in seconds, oldest first; each series is [name, colour, values]. */
  show(ages, series) {
    this.ages = ages;
    this.series = series;
    this.draw();
  }

  point(x) {
    this.pointer = x;
    this.draw();
  }

  draw() {
    const { ages, series } = this, { width, height } = this.svg.getBoundingClientRect();
    if (!width) return; // it is out of view
    const left = 40, right = width - 4, top = 18, bottom = height - 24;
    const span = Math.max(60, ages[0] - ages.at(-1) || 0);
    const tick = [15, 30, 60, 120].find((seconds) => (seconds / span) * (right - left) > 80) ?? 300;
    const most = Math.max(4, ...series.flatMap(([, , values]) => values));
    const decade = 10 ** Math.floor(Math.log10(most / 4));
    const step = decade * [1, 2, 5, 10].find((n) => n * decade * 4 >= most);
    const steps = Math.ceil(most / step);
    const x = (age) => right - ((age - ages.at(-1)) / span) * (right - left);
    const y = (value) => bottom - (value / (step * steps)) * (bottom - top);

    const parts = [];
    for (let n = 0; n <= steps; n++) {
      const at = Math.round(y(n * step)) + 0.5;
      parts.push(shape("line", { x1: left, x2: right, y1: at, y2: at }));
      parts.push(shape("text", { x: left - 8, y: at + 4, "text-anchor": "end" }, compact(n * step)));
    }
    for (let age = 0; age <= span; age += tick) {
      const label = !age ? "now" : age % 60 ? `−${age} s` : `−${age / 60} min`;
      const at = right - (age / span) * (right - left);
      parts.push(shape("text", { x: at, y: height - 6, "text-anchor": age ? "middle" : "end" }, label));
    }
    for (const [order, [, colour, values]] of ages.length ? series.entries() : []) {
      const d = path(values.map((value, at) => [x(ages[at]), y(value)]));
      if (!order) parts.push(shape("path", { class: `area ${colour}`, d: `${d}V${bottom}H${x(ages[0])}Z` }));
      parts.push(shape("path", { class: `curve ${colour}`, d }));
    }
    let chosen = ages.length - 1;
    if (this.pointer !== null && ages.length) {
      const distances = ages.map((age) => Math.abs(x(age) - this.pointer));
      chosen = distances.indexOf(Math.min(...distances));
      const at = x(ages[chosen]);
      parts.push(shape("line", { class: "cursor", x1: at, x2: at, y1: top, y2: bottom }));
    }
    this.svg.replaceChildren(...parts);
    this.legend.replaceChildren(...series.map(([name, colour, values]) => element(
      "span", "quiet", element("i", colour), name, element("b", "", this.format(values[chosen] ?? 0)),
    )));
  }
}

/** The rates and the depths of a broker or of one queue, side by side. */
class Charts {
  constructor(rates, depths, depthsTitle) {
    this.rates = new Chart(rates, "Messages per second", rate);
    this.depths = new Chart(depths, depthsTitle, grouped);
  }

  /** `history` has a list for each count, and `now` the latest depths. */
  show(history, now) {
    const { age } = history;
    // A sum over queues falls when one is deleted.
    const perSecond = (counts) => counts.slice(1).map(
      (count, at) => Math.max(0, count - counts[at]) / Math.max(0.001, age[at] - age[at + 1]),
    );
    this.rates.show(age.slice(1), [
      ["Published", "blue", perSecond(history.published)],
      ["Delivered", "amber", perSecond(history.delivered)],
      ["Acked", "green", perSecond(history.acked)],
    ]);
    this.depths.show([...age, 0], [
      ["Ready", "blue", [...history.ready, now.ready]],
      ["Unacked", "amber", [...history.unacked, now.unacked]],
    ]);
  }
}

/** A queue's recent depth, small enough for a table's cell. */
function trend({ samples }) {
  const depths = samples.map((sample) => sample.ready);
  const most = Math.max(...depths), least = Math.min(...depths);
  const y = (depth) => (most > least ? 18 - (16 * (depth - least)) / (most - least) : most ? 10 : 18);
  const points = depths.map((depth, at) => [1 + (78 * at) / (depths.length - 1), y(depth)]);
  const curve = { class: `curve ${most > least ? "blue" : "quiet"}`, opacity: most > least ? 1 : 0.35 };
  return shape("svg", {}, ...(depths.length > 1 ? [shape("path", { ...curve, d: path(points) })] : []));
}
