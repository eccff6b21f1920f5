// The result's pane. All text goes in as text, and never as HTML.

import { asSentence } from "./ask.js";

export const element = (id) => document.getElementById(id);
export const output = element("output");

// By code: what a warning means.
let meanings;
// The part of the source that has no translation yet.
const pending = made("span", { className: "pending" });

export function explainWarnings(byCode) {
  meanings = byCode;
}

function made(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function clear() {
  URL.revokeObjectURL(output.querySelector("a")?.href);
  output.replaceChildren();
  listWarnings();
}

// Adds a result's runs, and then `rest` as pending.
export function append({ runs = [], flagged, unmarked }, rest = "") {
  const nodes = document.createDocumentFragment();
  const marks = new Map();
  for (const [text, drafted, passage] of runs) {
    if (passage !== null && !marks.has(passage)) marks.set(passage, nodes.appendChild(mark(flagged[passage])));
    (marks.get(passage) ?? nodes).append(drafted ? made("span", { className: "drafted" }, text) : text);
  }
  pending.remove();
  pending.textContent = rest;
  output.append(nodes, ...(rest ? [pending] : []));
  listWarnings(unmarked + (flagged?.length - marks.size));
}

export function showFile({ file, flagged }) {
  const bytes = Uint8Array.from(atob(file.data), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  output.append(made("a", { className: "download", href, download: file.name }, `Download ${file.name}`));
  for (const passage of flagged) {
    output.append(made("p", {}, `Line ${passage.line}: `, mark(passage, passage.output)));
  }
  listWarnings();
}

function mark({ warnings }, ...text) {
  const title = warnings.map((code) => asSentence(meanings[code])).join(" ");
  const node = made("mark", { className: "flagged", title, tabIndex: -1 }, ...text);
  node.dataset.warnings = warnings.join(" ");
  return node;
}

// Each warning is a button that goes to its next passage.
function listWarnings(unmarked) {
  const buttons = Object.entries(meanings).flatMap(([code, meaning]) => {
    const passages = output.querySelectorAll(`[data-warnings~="${code}"]`);
    let next = 0;
    const onclick = () => passages[next++ % passages.length].focus();
    const count = passages.length > 1 ? ` (${passages.length})` : "";
    return passages.length ? [made("button", { type: "button", onclick }, asSentence(meaning) + count)] : [];
  });
  if (unmarked) buttons.push(made("button", { disabled: true }, `Flagged, but not marked: ${unmarked} more.`));
  element("warnings").replaceChildren(...buttons.map((button) => made("li", {}, button)));
}

// Keeps two panes at the same share of their heights. Returns a function to call after a change.
export function scrollTogether(...panes) {
  let [leader, follower] = panes;
  let placedAt;
  const room = (pane) => pane.scrollHeight - pane.clientHeight;
  const follow = () => {
    if (room(leader) > 0) follower.scrollTop = (leader.scrollTop / room(leader)) * room(follower);
    placedAt = follower.scrollTop;
  };
  for (const pane of panes) {
    pane.addEventListener("scroll", () => {
      if (pane === follower && pane.scrollTop === placedAt) return;
      [leader, follower] = [pane, panes.find((other) => other !== pane)];
      follow();
    });
  }
  // While the user types, the source leads.
  panes[0].addEventListener("input", () => ([leader, follower] = panes));
  return follow;
}
