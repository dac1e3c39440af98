"use strict";
// What the list and the source share. Text from the report only ever becomes text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const entries = data.rows.map((row) => Object.fromEntries(data.columns.map((name, i) => [name, row[i]])));
const sources = new Map(data.sources.map(([file, text]) => [file, text.replace(/\n$/, "").split("\n")]));
const byId = (id) => document.getElementById(id);
const isWrong = (entry) => entry.status === "missed" || entry.status === "rejected";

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

// What stands between backticks becomes code.
const prose = (text) => text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? element("code", "", part) : part));
const link = (text, href) => Object.assign(element("a", "", text), { href });

// Its content is made when it is first opened, so that thousands cost nothing.
function folded(className, summary, content, onClick) {
  const details = element("details", className, summary);
  const fill = () => details.children.length === 1 && details.append(...content());
  details.addEventListener("toggle", fill);
  summary.addEventListener("click", (event) => event.target.closest("a") || onClick(!details.open));
  details.unfold = () => {
    fill();
    details.open = true;
  };
  return details;
}

// An address is `#view?name=value&...`. Each view has `show(params)`, which draws that state and goes there.
const views = new Map();

function address(view, params) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return `#${view}${query && "?"}${query}`;
}

function currentAddress() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

// Puts a state that is already drawn into the address bar. With `isStep`, Back undoes it.
function record(view, params, isStep = false) {
  history[isStep ? "pushState" : "replaceState"](null, "", address(view, params));
  history.scrollRestoration = "manual";
  keepInLinks(view, params);
}

// The links that only go to a view must not reset it.
function keepInLinks(view, params) {
  for (const anchor of document.querySelectorAll(`a[data-view=${view}]`)) anchor.href = address(view, params);
}

function followAddress() {
  const { view, params } = currentAddress();
  history.scrollRestoration = views.has(view) ? "manual" : "auto";
  if (views.has(view)) {
    views.get(view).show(params);
    keepInLinks(view, params);
    return;
  }
  const closed = byId(view)?.closest("details:not([open])");
  if (closed) {
    closed.open = true;
    byId(view).scrollIntoView();
  }
}

function copyButton(label, source, text = source.textContent) {
  const button = Object.assign(element("button", "", label), { type: "button" });
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that came over plain HTTP has no clipboard.
      getSelection().selectAllChildren(source);
      button.textContent = "Selected: now copy it";
    }
  });
  button.addEventListener("blur", () => (button.textContent = label));
  return button;
}

for (const row of document.querySelectorAll("[data-patch]")) {
  row.prepend(copyButton("Copy the patch", row.nextElementSibling, data.patches[row.dataset.patch]));
}
addEventListener("hashchange", followAddress);
addEventListener("DOMContentLoaded", followAddress);
// A link to the current address raises no event.
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && followAddress());
