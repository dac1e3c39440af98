"use strict";
// Draws the source and the list of mutants. Text from the report only ever becomes text nodes.

const PAGE = 50;
const data = JSON.parse(document.getElementById("data").textContent);
const entries = data.rows.map((row) => Object.fromEntries(data.columns.map((name, i) => [name, row[i]])));
const sources = new Map(data.sources);
const [filters, list, more, shown, files, code] = ["filters", "list", "more", "shown", "file", "code"].map((id) =>
  document.getElementById(id),
);
const isWrong = (entry) => data.wrong.includes(entry.status);
let matching = [];
let finding = null;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), className ? { className } : {});
  node.append(...children.filter((child) => child !== null));
  return node;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(item[key])) groups.set(item[key], []);
    groups.get(item[key]).push(item);
  }
  return groups;
}

// Its content is made when it is first opened, so that thousands cost nothing.
function folded(className, summary, content) {
  const details = element("details", className, summary);
  details.addEventListener("toggle", () => details.append(...content()), { once: true });
  return details;
}

function diff(entry) {
  const lines = entry.diff.split("\n").slice(2).filter((line) => /^[-+]/.test(line));
  return element("pre", "", ...lines.map((line) => element(line[0] === "-" ? "del" : "ins", "", line)));
}

function link(text, dataset, href) {
  const anchor = Object.assign(element("a", "", text), { href });
  Object.assign(anchor.dataset, dataset);
  return anchor;
}

function mutant(entry) {
  const status = element("b", isWrong(entry) ? "wrong" : "", entry.status === "rejected" ? "false kill" : entry.status);
  const summary = element(
    "summary",
    "",
    status,
    entry.cause ? element("span", "tag", entry.cause) : null,
    element("span", "quiet", `${entry.file}:${entry.line}`),
    element("span", "", entry.id),
    element("code", "quiet", entry.change),
  );
  return folded("mutant", summary, () => {
    const parts = [diff(entry)];
    if (entry.reason) parts.push(element("p", "", entry.reason));
    if (entry.test) parts.push(element("p", "", `Failing test: ${entry.test}`));
    if (entry.witness !== null) {
      const size = entry.severity && entry.severity < 1e29 ? `, by up to ${entry.severity.toExponential(1)}` : "";
      parts.push(element("p", "", `Witness (${entry.symptom}${size}):`), element("pre", "", data.witnesses[entry.witness]));
    }
    const links = element("p", "filters", link("In the source", { file: entry.file, line: entry.line }, "#source"));
    if (entry.witness !== null && data.corpus) links.append(element("code", "", `mutkern replay ${entry.id} --corpus ${data.corpus}`));
    return [...parts, links];
  });
}

function showMore() {
  const added = matching.slice(list.children.length, list.children.length + PAGE).map(mutant);
  list.append(...added);
  more.hidden = list.children.length === matching.length;
  const scope = finding === null ? "" : ` in finding ${finding + 1}`;
  shown.textContent = `Showing ${list.children.length} of ${matching.length} that match${scope}.`;
  return added[0];
}

function applyFilters() {
  const { text, ...exact } = Object.fromEntries(new FormData(filters));
  const wanted = Object.entries(exact).filter(([, value]) => value);
  const words = text.toLowerCase();
  matching = entries.filter(
    (entry) =>
      (finding === null || entry.finding === finding) &&
      wanted.every(([name, value]) => entry[name] === value) &&
      (!words || `${entry.id} ${entry.file}:${entry.line} ${entry.diff}`.toLowerCase().includes(words)),
  );
  list.replaceChildren();
  showMore();
}

function showSource() {
  const byLine = groupBy(entries.filter((entry) => entry.file === files.value), "line");
  const rows = document.createDocumentFragment();
  (sources.get(files.value) ?? "").replace(/\n$/, "").split("\n").forEach((text, index) => {
    const own = byLine.get(index + 1) ?? [];
    const [wrong, right] = [isWrong, (entry) => entry.status === "detected"].map((test) => own.filter(test).length);
    const marks = [String(index + 1), wrong ? `${wrong}✗` : "", right ? `${right}✓` : own.length && !wrong ? "·" : "", text];
    const line = element(own.length ? "summary" : "div", wrong ? "line blind" : "line", ...marks.map((mark) => element("span", "", mark)));
    const ordered = () => [...own].sort((a, b) => isWrong(b) - isWrong(a));
    rows.append(own.length ? folded("", line, () => [element("div", "under", ...ordered().map(mutant))]) : line);
  });
  code.replaceChildren(rows);
  code.scrollTo(0, 0);
}

function goToLine(file, line) {
  if (!sources.has(file)) return;
  files.value = file;
  showSource();
  const row = code.children[line - 1];
  if (!row) return;
  row.open = true;
  document.getElementById("source").scrollIntoView();
  code.scrollTop = row.offsetTop - 60;
  (row.querySelector("summary") ?? code).focus({ preventScroll: true });
}

function select(wanted) {
  filters.reset();
  finding = wanted.finding === undefined ? null : Number(wanted.finding);
  filters.elements.family.value = wanted.family ?? "";
  const own = entries.filter((entry) => !wanted.family || entry.family === wanted.family);
  filters.elements.status.value = wanted.status ?? data.wrong.find((status) => own.some((entry) => entry.status === status)) ?? "";
  applyFilters();
}

for (const menu of filters.querySelectorAll("select")) {
  const values = [...groupBy(entries, menu.name).keys()].filter(Boolean).sort();
  menu.append(...values.map((value) => new Option(value === "rejected" ? "rejected (false kill)" : value, value)));
}
const wrongByFile = groupBy(entries.filter(isWrong), "file");
const wrongIn = (file) => wrongByFile.get(file)?.length ?? 0;
for (const file of [...sources.keys()].sort((a, b) => wrongIn(b) - wrongIn(a))) {
  files.append(new Option(`${file} (${wrongIn(file)} ✗)`, file));
}

filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  finding = null;
  applyFilters();
});
files.addEventListener("change", showSource);
more.addEventListener("click", () => showMore().querySelector("summary").focus());
document.addEventListener("click", (event) => {
  const wanted = event.target.closest("a")?.dataset ?? {};
  if (wanted.file !== undefined) {
    event.preventDefault();
    goToLine(wanted.file, Number(wanted.line));
  } else if (Object.keys(wanted).length) {
    select(wanted);
  }
});
select({});
showSource();
