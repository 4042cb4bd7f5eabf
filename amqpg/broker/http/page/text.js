// Numbers, times and names as people read them.

const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const collate = new Intl.Collator("en", { numeric: true }).compare;
const rate = (n) => (n > 0 && n < 10 ? n.toFixed(1) : grouped(n));
const counted = (n, noun) => `${grouped(n)} ${noun}${n === 1 ? "" : "s"}`;
const total = (rows, key) => rows.reduce((sum, row) => sum + row[key], 0);
const moment = (ms) => new Date(ms).toLocaleString("sv"); // which writes the year first

// Persian, Indic scripts and emoji are spelt with joiners. Elsewhere one would hide a difference.
const INVISIBLE = /(?<=[^\p{ASCII}\p{C}])([\u200c\u200d])(?!\p{ASCII})|\p{C}/gu;

/** Spell out what is invisible or would reorder its neighbours. */
const legible = (text) => text.replace(INVISIBLE, (c, joiner) => joiner ?? `\\u{${c.codePointAt(0).toString(16)}}`);
const legibleLines = (text) => text.replace(/[^\t\r\n]+/g, legible);

/** A name inside a sentence, whose order it cannot upset. */
const quoted = (name) => `“\u2068${legible(name)}\u2069”`;

/** A name as one word of a shell's command. */
const shellWord = (name) => (/^\w[\w.:@/-]*$/.test(name) ? name : `'${legible(name).replaceAll("'", "'\\''")}'`);

function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(n || 1) / 10)), value = n / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= s) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}
