// One mutant or control: its row, its diff, and what is known about it.

const PATCH_EFFECTS = { detects: "detects", leaves: "still misses", loses: "no longer detects" };

// Returns the hunks of a diff that has no context: the number of the first old line, and the old and new lines.
function hunks(entry) {
  const found = [];
  for (const line of entry.diff.split("\n").slice(2)) {
    const head = line.match(/^@@ -(\d+)(,0)?/);
    if (head) found.push({ first: Number(head[1]) + Boolean(head[2]), removed: [], added: [] });
    else if (/^[-+]/.test(line)) found.at(-1)?.[line[0] === "-" ? "removed" : "added"].push(line.slice(1));
  }
  return found;
}

// Splits a line into the part that differs from `other`, as a mark, and what lies around it.
function marked(line, other = "") {
  const [own, others] = [line, other].map((text) => text.match(/\s+|\w+|[-+*/<>=!&|]+|./gu) ?? []);
  const shared = Math.min(own.length, others.length);
  let [start, tail] = [0, 0];
  while (start < shared && own[start] === others[start]) start++;
  while (start + tail < shared && own.at(-1 - tail) === others.at(-1 - tail)) tail++;
  let end = own.length - tail;
  while (start < end && !own[start].trim()) start++;
  // Where the other line only adds something, the mark goes on the token before that.
  if (start === end) start = Math.max(0, start - (own[start - 1]?.trim() ? 1 : 2));
  const [before, changed, after] = [[0, start], [start, end], [end]].map((ends) => own.slice(...ends).join(""));
  return [before, changed.trim() ? element("mark", "", changed) : changed, after];
}

const counterpart = (hunk, side, index) => (hunk.removed.length === hunk.added.length ? hunk[side][index] : "");

function diff(entry) {
  const [rows, lines, all] = [[], sources.get(entry.file) ?? [], hunks(entry)];
  const row = (tag, number, ...parts) => rows.push(element(tag, "", element("i", "", String(number)), element("span", "", ...parts)));
  let next = 1;
  all.forEach((hunk, index) => {
    // A statement that was moved makes sense only with the lines that it passed.
    const from = index && hunk.first - next <= 6 ? next : Math.max(next, hunk.first - 1);
    if (index && from > next) row("div", "", "...");
    for (let n = from; n < hunk.first && n <= lines.length; n++) row("div", n, " ", lines[n - 1]);
    hunk.removed.forEach((text, i) => row("del", hunk.first + i, "-", ...marked(text, counterpart(hunk, "added", i))));
    hunk.added.forEach((text, i) => row("ins", "", "+", ...marked(text, counterpart(hunk, "removed", i))));
    next = hunk.first + hunk.removed.length;
  });
  return element("pre", "diff", ...rows);
}

function facts(entry) {
  const say = (...parts) => element("p", "", ...parts);
  const parts = [element("p", "quiet", data.meanings[entry.status] ?? "")];
  if (entry.reason) parts.push(say(element("b", "", "Reason: "), ...prose(entry.reason)));
  if (entry.test) parts.push(say(element("b", "", "Failing test: "), entry.test));
  if (entry.finding) {
    const { title, text, remedy } = data.findings[entry.finding];
    parts.push(say(link(title, `#finding-${entry.finding}`), ": ", ...prose(`${text} ${remedy}`)));
  }
  if (entry.rejected_by) {
    const names = (isRejected) => data.checkers.filter((_, i) => entry.rejected_by.includes(i) === isRejected).join(", ") || "none";
    parts.push(say(element("b", "", "Rejected by: "), names(true)), say(element("b", "", "Accepted by: "), names(false)));
  }
  if (entry.variation) parts.push(say(link("Witness", "#term-witness"), ": ", ...prose(entry.variation)));
  if (entry.patch) parts.push(say(link("The patch", "#patch"), ` ${PATCH_EFFECTS[entry.patch]} this fault.`));
  if (entry.witness !== null) {
    const size = entry.severity && entry.severity < 1e29 ? `a relative error of up to ${entry.severity.toExponential(1)}` : null;
    const symptom = [entry.symptom, size].filter(Boolean).join(", ");
    parts.push(say(link("Witness", "#term-witness"), symptom ? ` (${symptom}):` : ":"), element("pre", "", data.witnesses[entry.witness]));
  }
  return parts;
}

function actions(entry) {
  const row = element("p", "filters", link("Link to it", address("mutants", { id: entry.id })));
  if (sources.has(entry.file)) {
    row.prepend(link("In the source", address("source", { file: entry.file, line: entry.line, id: entry.id })));
  }
  if (data.replay && (entry.witness !== null || (data.isLibrary && !entry.benign))) {
    const command = element("code", "", `mutkern replay ${entry.id} ${data.replay}`);
    row.append(command, copyButton("Copy", command));
  }
  return row;
}

function mutant(entry, onClick) {
  const summary = element(
    "summary",
    "",
    element("b", isWrong(entry) ? "wrong" : "", entry.status === "rejected" ? "false kill" : entry.status),
    entry.cause ? element("span", "tag", entry.cause) : null,
    element("span", "quiet", `${entry.file}:${entry.line}`),
    element("span", "", entry.id),
    element("code", "quiet", ...entry.change.split("  ->  ").flatMap((side, i) => (i ? [element("span", "arrow", " → "), side] : [side]))),
    entry.status === "undecided" && entry.reason ? element("span", "why", ...prose(entry.reason)) : null,
  );
  const details = folded("mutant", summary, () => [diff(entry), ...facts(entry), actions(entry)], onClick);
  return Object.assign(details, { entry });
}
