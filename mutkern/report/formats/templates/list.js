// The list of mutants and its filters. Its state is the parameters of the address `#mutants?...`.

const [PAGE, MOST_DRAWN] = [50, 1000];
const [filters, list, more, shown, scope] = ["filters", "list", "more", "shown", "scope"].map(byId);
const menus = [...filters.querySelectorAll("select")];
let [chosen, drawn, matching] = [{}, null, []];

const squeezed = (text) => text.toLowerCase().split(/\s+/).filter(Boolean).join(" ");
const isRejectedBy = (entry, name) => (name ? entry.rejected_by.includes(data.checkers.indexOf(name)) : entry.rejected_by.length > 0);

// In a comparison, the status depends on the chosen checker.
function setStatuses(checker) {
  for (const entry of data.checkers ? entries : []) {
    const [rejected, accepted] = entry.benign ? ["rejected", "accepted"] : ["detected", "missed"];
    entry.status = isRejectedBy(entry, checker) ? rejected : accepted;
  }
}

// The text is looked for as it was typed. If it is nowhere, its words may stand anywhere.
function search(text) {
  const phrase = squeezed(text);
  if (!phrase) return entries;
  for (const entry of entries) {
    entry.text ??= squeezed([entry.id, `${entry.file}:${entry.line}`, entry.reason, entry.test, entry.diff].join(" "));
  }
  const found = entries.filter((entry) => entry.text.includes(phrase));
  return found.length ? found : entries.filter((entry) => phrase.split(" ").every((word) => entry.text.includes(word)));
}

function passes(entry, { checker, unlike, ...params }) {
  const names = ["family", "cause", "problem", "finding", "patch", "file", "line"];
  const differs = !unlike || !data.checkers || isRejectedBy(entry, unlike) !== isRejectedBy(entry, checker);
  return differs && names.every((name) => !params[name] || String(entry[name]) === params[name]);
}

// Until a status is chosen, the list shows what needs attention, and a search covers every status.
function usualStatus(candidates) {
  if (squeezed(chosen.text ?? "") || chosen.finding || chosen.patch || chosen.line) return "any";
  return data.attention.find((status) => candidates.some((entry) => entry.status === status)) ?? "any";
}

function drawList() {
  setStatuses(chosen.checker);
  const found = search(chosen.text ?? "");
  const candidates = found.filter((entry) => passes(entry, chosen));
  const status = chosen.status || usualStatus(candidates);
  matching = candidates.filter((entry) => status === "any" || entry.status === status);
  const outside = found === entries ? 0 : found.length - matching.length;
  const isWidened = outside > 0 && !matching.length;
  if (isWidened) matching = found;
  for (const menu of menus) menu.value = menu.name === "status" ? status.replace("any", "") : (chosen[menu.name] ?? "");
  if (filters.elements.text.value !== (chosen.text ?? "")) filters.elements.text.value = chosen.text ?? "";
  drawScope(outside, isWidened);
  drawn = address("mutants", chosen);
  list.replaceChildren();
  showMore();
}

// Names the filters that have no menu, and the matches that the filters hide.
function drawScope(outside, isWidened) {
  const without = (...names) => address("mutants", { ...chosen, ...Object.fromEntries(names.map((name) => [name, ""])) });
  const note = (...parts) => scope.append(element("p", "caveat", ...parts));
  scope.replaceChildren();
  if (chosen.finding) {
    const { title, text } = Object.hasOwn(data.findings, chosen.finding) ? data.findings[chosen.finding] : { title: "No such finding", text: "" };
    note(element("b", "", title), ". ", ...prose(text), " ", link("Remove this filter", without("finding")));
  }
  if (chosen.patch) {
    const effect = Object.hasOwn(PATCH_EFFECTS, chosen.patch) ? PATCH_EFFECTS[chosen.patch] : chosen.patch;
    note(`Only the faults that the patch ${effect}. `, link("Remove this filter", without("patch")));
  }
  if (chosen.file || chosen.line) {
    note(`Only ${[chosen.file, chosen.line].filter(Boolean).join(":")}. `, link("Remove this filter", without("file", "line")));
  }
  const everywhere = address("mutants", { checker: chosen.checker, text: chosen.text });
  if (isWidened) note("Nothing within the filters has this text, so the list ignores them.");
  else if (outside) note(`${outside} more with this text ${outside > 1 ? "are" : "is"} outside the filters. `, link("Show all", everywhere));
}

function showMore(number = PAGE) {
  const onClick = (entry) => (isOpened) => record("mutants", isOpened ? { ...withStatus(), id: entry.id } : chosen);
  const added = matching.slice(list.children.length, list.children.length + number).map((entry) => mutant(entry, onClick(entry)));
  list.append(...added);
  more.hidden = list.children.length === matching.length;
  shown.textContent = matching.length ? `Showing ${list.children.length} of ${matching.length} that match.` : "Nothing matches.";
  return added[0];
}

// An id with no filter stands for that mutant alone, so an address within the whole list names the status.
const withStatus = () => (Object.values(chosen).some(Boolean) ? chosen : { status: filters.elements.status.value || "any" });

views.set("mutants", {
  show({ id, ...params }) {
    chosen = params;
    if (address("mutants", chosen) !== drawn) drawList();
    let index = matching.findIndex((entry) => entry.id === id);
    if (id && (index < 0 || index >= MOST_DRAWN || !Object.keys(params).length)) {
      chosen = { checker: params.checker, text: id };
      drawList();
      index = matching.findIndex((entry) => entry.id === id);
    }
    if (index >= list.children.length) showMore(index - list.children.length + PAGE);
    const row = list.children[index];
    row?.unfold();
    (index > 0 ? row : byId("mutants")).scrollIntoView({ block: index > 0 ? "center" : "start" });
    (row?.firstChild ?? byId("mutants")).focus({ preventScroll: true });
  },
});

for (const menu of menus.filter((menu) => !menu.dataset.fixed)) {
  const values = [...groupBy(entries, menu.name).keys()].filter(Boolean).sort();
  menu.append(...values.map((value) => new Option(value === "rejected" ? "false kill" : value, value)));
  menu.parentElement.hidden = !values.length || (menu.name === "problem" && values.length < 2);
}
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", ({ target: { name, value } }) => {
  if (currentAddress().view !== "mutants") record("mutants", chosen);
  const isStep = name !== "text" || !chosen.text; // Back undoes a whole search, and not a letter
  chosen = { ...chosen, [name]: name === "status" ? value || "any" : value };
  drawList();
  record("mutants", chosen, isStep);
});
more.addEventListener("click", () => showMore().firstChild.focus());
drawList();
