// A table and its kinds of column. A column sorts by `value`, and shows `content` or else that value.
// A `minor` one is left out on a tablet, and a `middling` one too on a phone.

const text = (title, key, kind = "") => ({ title, kind, value: (row) => row[key] ?? "", isText: true });
const queueName = (title, key) => ({ ...text(title, key, "name"), content: (row) => queueLink(row.vhost, row[key]) });
const number = (title, key, kind = "", format = grouped) => ({
  title,
  kind: `number ${kind}`,
  value: (row) => row[key] ?? -1,
  content: (row) => element("span", row[key] ? "" : "quiet", row[key] == null ? "–" : format(row[key])),
});
const tags = (title, kind, list) => ({
  title,
  kind,
  isText: true,
  value: (row) => list(row).filter(Boolean).map(([name]) => name).join(" "),
  content: (row) => element("span", "", ...list(row).filter(Boolean).map((tag) => badge(...tag))),
});
const actions = (list) => ({ title: "", kind: "actions", content: (row) => buttons(...list(row)) });

class Table {
  /** With `onSort`, a click on a column's title calls that with the column. */
  constructor(columns, onSort) {
    this.columns = columns;
    this.heads = columns.map((column) => {
      const sorter = onSort && column.value && element("button", "", column.title);
      if (sorter) sorter.onclick = () => onSort(column);
      return element("th", column.kind, sorter || column.title);
    });
    this.body = element("tbody", "");
    this.lines = new Map();
    const head = element("thead", "", element("tr", "", ...this.heads));
    this.node = element("div", "scroll", element("table", "", head, this.body));
  }

  /** A row with a `key` keeps its line wherever it moves. */
  show(rows) {
    this.lines = new Map(rows.map((row, at) => {
      const key = row.key ?? at, line = this.lines.get(key) ?? element("tr", "");
      update(line, ...this.columns.map((c) => element("td", c.kind, c.content?.(row) ?? named(c.value(row)))));
      return [key, line];
    }));
    arrange(this.body, [...this.lines.values()]);
  }

  markSorted(column, ascending) {
    this.heads.forEach((head, at) => {
      head.ariaSort = this.columns[at] !== column ? null : ascending ? "ascending" : "descending";
    });
  }
}
