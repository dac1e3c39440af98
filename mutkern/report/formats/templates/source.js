// The source, with each line's mutants. Its state is the parameters of the address `#source?...`.

const [files, code] = ["file", "code"].map(byId);
const isOpenQuestion = (entry) => data.isLibrary && entry.status === "undecided";
const urgency = (entry) => 2 * isWrong(entry) + isOpenQuestion(entry);

// Maps the number of each line that a mutant changes to that line's text, with the change marked.
function changedLines(entry) {
  const pairs = (hunk) => hunk.removed.map((text, i) => [hunk.first + i, marked(text, counterpart(hunk, "added", i))]);
  return new Map(entry ? hunks(entry).flatMap(pairs) : []);
}

function sourceLine(file, line, parts, own) {
  const counted = (test, sign) => (own.some(test) ? `${own.filter(test).length}${sign}` : "");
  const number = Object.assign(link(String(line), address("source", { file, line })), { tabIndex: -1 });
  const cells = [
    number,
    element("span", "wrong", counted(isWrong, "✗")),
    data.isLibrary ? element("span", "quiet", counted(isOpenQuestion, "?")) : null,
    element("span", "right", counted((entry) => entry.status === "detected", "✓") || (own.length && !own.some(urgency) ? "·" : "")),
    element("code", "", ...parts),
  ];
  if (!own.length) return element("div", "line", ...cells);
  const onClick = (id) => (isOpened) => record("source", { file, line, id: isOpened && id });
  const ordered = () => [...own].sort((a, b) => urgency(b) - urgency(a)).map((entry) => mutant(entry, onClick(entry.id)));
  const summary = element("summary", own.some(isWrong) ? "line blind" : "line", ...cells);
  return folded("", summary, () => [element("div", "under", ...ordered())], onClick(null));
}

function drawSource(file, fault) {
  const byLine = groupBy(entries.filter((entry) => entry.file === file), "line");
  const [changed, rows] = [changedLines(fault), document.createDocumentFragment()];
  (sources.get(file) ?? []).forEach((text, i) => rows.append(sourceLine(file, i + 1, changed.get(i + 1) ?? [text], byLine.get(i + 1) ?? [])));
  files.value = file;
  code.replaceChildren(rows);
  const first = Math.min(...[...byLine].filter(([, own]) => own.some(urgency)).map(([line]) => line));
  scrollToLine(code.children[first - 1]);
}

const scrollToLine = (row) => code.scrollTo(0, row ? row.offsetTop - 60 : 0);

views.set("source", {
  show({ file, line, id }) {
    file = sources.has(file) ? file : files.options[0]?.value;
    drawSource(file, entries.find((entry) => entry.id === id && entry.file === file));
    byId("source").scrollIntoView();
    const row = code.children[Number(line) - 1];
    if (!row) return;
    (row.querySelector(".line") ?? row).setAttribute("aria-current", "location");
    row.unfold?.();
    const fault = [...row.querySelectorAll(".mutant")].find((details) => details.entry.id === id);
    if (fault) {
      fault.parentElement.prepend(fault); // next to its line, however many others that has
      fault.setAttribute("aria-current", "true");
      fault.unfold();
    }
    scrollToLine(row);
    const mark = row.querySelector(".line mark");
    if (mark && mark.offsetLeft + 80 > code.clientWidth) code.scrollLeft = mark.offsetLeft - code.clientWidth / 3;
    ((fault ?? row).querySelector("summary") ?? code).focus({ preventScroll: true });
  },
});

const byFile = groupBy(entries, "file");
const countIn = (file, test) => (byFile.get(file) ?? []).filter(test).length;
for (const file of [...sources.keys()].sort((a, b) => countIn(b, urgency) - countIn(a, urgency))) {
  const undecided = data.isLibrary ? `, ${countIn(file, isOpenQuestion)} ?` : "";
  files.append(new Option(`${file} (${countIn(file, isWrong)} ✗${undecided})`, file));
}
files.addEventListener("change", () => {
  if (currentAddress().view !== "source") record("source", {});
  drawSource(files.value);
  record("source", { file: files.value }, true);
});
drawSource(files.value);
