// The page sends its whole text, with the model's outputs for the sentences of the last one. The
// server finds the sentences, and decodes only those that are new.

import { ask, noAnswer } from "./ask.js";
import { append, clear, element, explainWarnings, output, scrollTogether, showFile } from "./result.js";

const AUTO = "auto";
const [FIRST_RETRY_MS, LONGEST_RETRY_MS] = [1000, 15_000];
// A summary takes too long to redo at each key.
const TYPING_PAUSE_MS = 400;
const TABLE = /\.(csv|tsv|tab)$/i;

const [source, key, summarize] = ["source", "key", "summarize"].map(element);
const [from, to] = ["source-language", "target-language"].map(element);
const keepInStep = scrollTogether(source, output);

let about;
// The file that stands in place of the text, if there is one.
let file;
// The model's outputs, by keys that the server makes: an object for each model on the way.
let memory = [];
// The request that is under way: its `text`, its `controller`, and whether it `isLong`.
let running;
// The finished result for the current text, which is all that may be copied.
let finished;
let timer;
let retryMs = FIRST_RETRY_MS;

function update() {
  clearTimeout(timer);
  finish(null);
  output.classList.add("stale");
  output.ariaBusy = "true";
  // A short request goes on, as its result is the best hint for the next.
  if (running && !running.isLong) return;
  stop();
  if (summarize.checked && !file) timer = setTimeout(send, TYPING_PAUSE_MS);
  else send();
}

function stop() {
  running?.controller.abort();
  running = null;
  element("progress").hidden = true;
}

function finish(text) {
  finished = text;
  Object.assign(element("copy"), { disabled: !text, textContent: "Copy" });
}

async function send() {
  const request = { text: source.value, controller: new AbortController(), isLong: summarize.checked };
  const { signal } = (running = request).controller;
  let problem, result;
  try {
    if (about.needsKey && !key.value.trim()) throw new Error("Enter the API key to begin.");
    result = await (file ? workOnFile(request) : request.text.trim() && workOnText(request));
  } catch (error) {
    problem = error;
  }
  if (signal.aborted) return;
  stop();
  if (request.text !== source.value) return update();
  showProblem(problem);
  output.classList.toggle("failed", Boolean(problem?.isTemporary));
  if (!result) element("status").textContent = "";
  if (problem?.isTemporary) return retry(request);
  retryMs = FIRST_RETRY_MS;
  if (!result) clear();
  finish(result?.runs?.map(([text]) => text).join(""));
  output.classList.remove("stale");
  output.ariaBusy = "false";
}

function retry({ text }) {
  if (!output.hasChildNodes() && !file && !summarize.checked) {
    append({}, text);
    output.classList.remove("stale");
  }
  timer = setTimeout(send, retryMs);
  retryMs = Math.min(2 * retryMs, LONGEST_RETRY_MS);
}

function fieldsOfTask() {
  const languages = to.hidden ? {} : { source: from.value, target: to.value };
  return { api_key: key.value, summarize: summarize.checked, ...languages };
}

// Returns the whole result, or nothing if the text has changed during the previews.
async function workOnText(request) {
  const fields = { q: request.text, ...fieldsOfTask() };
  const bodies = [{ ...fields, memory }, fields].map((each) => JSON.stringify(each));
  const body = bodies.find((each) => new Blob([each]).size <= about.maxBody);
  if (!body) throw new Error(`The text is too long: the server takes ${megabytes(about.maxBody)}.`);
  let covered = 0;
  for await (const result of answers("page/work", request, body, body.length)) {
    if (!result.covers) {
      memory = result.memory;
      show(() => append(result));
      return result;
    }
    memory = result.memory.map((own, index) => Object.assign(memory[index] ?? {}, own));
    if (request.text !== source.value) return;
    const isFirst = !covered;
    covered += result.covers;
    show(() => append(result, request.text.slice(covered)), isFirst);
    showProgress((request.share = covered / request.text.length));
    output.classList.remove("stale", "failed");
    showProblem();
  }
  throw noAnswer();
}

async function workOnFile(request) {
  if (file.size > about.maxUpload) throw new Error(`The file is too large: the server takes ${megabytes(about.maxUpload)}.`);
  const body = new FormData();
  for (const field of Object.entries(fieldsOfTask())) body.append(...field);
  const columns = element("columns-field").hidden ? [] : element("columns").value.split(",");
  for (const column of columns) body.append("column", column.trim());
  // A folder, or a file that has gone, would fail as if the server were down.
  const data = await file.arrayBuffer().catch(() => Promise.reject(new Error("The file cannot be read.")));
  body.append("file", new Blob([data]), file.name);
  for await (const result of answers("page/file", request, body, file.size)) {
    show(() => (result.file ? showFile(result) : append(result)));
    return result;
  }
  throw noAnswer();
}

// Yields the previews and the result, and meanwhile shows how far the work is.
async function* answers(path, request, body, size) {
  const began = performance.now();
  showProgress();
  for await (const answer of ask(path, { body, size, signal: request.controller.signal })) {
    request.isLong ||= Boolean(answer.pulse || answer.covers);
    if (answer.pulse) {
      if (request.text !== source.value) return;
      const [done, total] = answer.pulse;
      showProgress(request.share ?? (done && done / total));
      continue;
    }
    showFigures(answer, performance.now() - began);
    yield answer;
  }
}

function show(add, replaces = true) {
  const { scrollTop } = output;
  if (replaces) clear();
  add();
  output.scrollTop = scrollTop;
  keepInStep();
}

const megabytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(2))} MB`;

function showProgress(share) {
  const bar = element("progress");
  bar.hidden = false;
  if (!share) return bar.removeAttribute("value");
  bar.value = share;
  element("status").textContent = `${Math.min(Math.floor(100 * share), 99)}% done`;
}

function showFigures({ tokens, passes, source: code }, milliseconds) {
  const time = milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
  const work = passes && `${tokens} tokens in ${passes} ${passes > 1 ? "passes" : "pass"}`;
  const detected = from.value === AUTO && about.languages.find((each) => each.code === code);
  element("status").textContent = [detected && `From ${detected.name}`, time, work].filter(Boolean).join(" · ");
}

// An alert that is set again is read out again.
function showProblem(error) {
  const [problem, message] = [element("problem"), error?.message ?? ""];
  if (problem.textContent !== message) Object.assign(problem, { textContent: message, hidden: !error });
}

// Takes the first of the wanted codes that is on offer.
function offer(select, languages, wanted) {
  select.replaceChildren(...languages.map(({ name, code }) => new Option(name, code)));
  select.value = [...wanted, languages[0]?.code].find((code) => languages.some((each) => each.code === code));
}

function offerTargets(wanted) {
  const sources = about.languages.filter((each) => from.value === AUTO || each.code === from.value);
  const targets = new Set(sources.flatMap((each) => each.targets));
  offer(to, about.languages.filter((each) => targets.has(each.code)), [wanted, about.pair?.[1]]);
}

function startAgain() {
  stop();
  memory = [];
  clear();
  from.hidden = to.hidden = summarize.checked || !about.pair;
  output.lang = to.hidden ? "" : to.value;
  source.hidden = Boolean(file);
  element("file").hidden = !file;
  element("file-name").textContent = file?.name;
  element("columns-field").hidden = summarize.checked || !TABLE.test(file?.name);
  element("chooser").accept = about.extensions[summarize.checked ? "summarize" : "translate"];
  element("status").textContent = "";
  update();
}

function open(chosen) {
  file = chosen;
  element("chooser").value = "";
  startAgain();
}

function showMarks() {
  const { checked } = element("marks");
  output.classList.toggle("marked", checked);
  element("legend").hidden = !checked;
}

async function copy() {
  const text = finished;
  // Plain HTTP to another machine has no clipboard API.
  const isCopied = await (navigator.clipboard?.writeText(text).then(() => true, () => false) ?? copySelected());
  if (text === finished) element("copy").textContent = isCopied ? "Copied" : "Not copied";
}

function copySelected() {
  getSelection().selectAllChildren(output);
  return document.execCommand("copy");
}

// The choices outlast the browser, and the key lasts as long as the tab. No text is stored.
function remember() {
  const choices = { from: from.value, to: to.value, summarize: summarize.checked, marks: element("marks").checked };
  try {
    localStorage.specdec = JSON.stringify(choices);
    sessionStorage.specdecKey = key.value;
  } catch {
    // The browser may forbid storage.
  }
}

function remembered() {
  try {
    return { ...JSON.parse(localStorage.specdec ?? "{}"), key: sessionStorage.specdecKey };
  } catch {
    return {};
  }
}

function listen() {
  const on = (id, type, listener) => element(id).addEventListener(type, listener);
  on("source", "input", update);
  on("source-language", "change", () => {
    offerTargets(to.value);
    startAgain();
  });
  for (const id of ["target-language", "modes", "columns"]) on(id, "change", startAgain);
  on("key", "input", () => {
    stop();
    clearTimeout(timer);
    timer = setTimeout(update, TYPING_PAUSE_MS);
    remember();
  });
  on("open", "click", () => element("chooser").click());
  on("chooser", "change", ({ target }) => open(target.files[0]));
  on("close", "click", () => {
    open(null);
    source.focus();
  });
  on("copy", "click", copy);
  on("marks", "change", showMarks);
  addEventListener("change", remember);
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type !== "drop") return;
      if (event.dataTransfer.files.length === 1) open(event.dataTransfer.files[0]);
      else showProblem(new Error("Drop one file at a time."));
    });
  }
}

async function start() {
  try {
    [about] = await Array.fromAsync(ask("page/about"));
    if (!about) throw noAnswer();
  } catch (error) {
    showProblem(error);
    return setTimeout(start, 2 * FIRST_RETRY_MS);
  }
  const chosen = remembered();
  explainWarnings(about.warnings);
  element("models").textContent = element("models").title = about.models.join(", ");
  Object.assign(key, { hidden: !about.needsKey, value: chosen.key ?? "" });
  element("modes").hidden = !(about.translates && about.summarizes);
  const summarizes = about.summarizes && (chosen.summarize || !about.translates);
  element(summarizes ? "summarize" : "translate").checked = true;
  const sources = about.languages.filter((each) => each.targets.length && each.code !== AUTO);
  const canDetect = sources.length > 1 || about.languages.some((each) => each.code === AUTO);
  const detection = canDetect ? [{ code: AUTO, name: "Detect language" }] : [];
  offer(from, [...detection, ...sources], [chosen.from, about.pair?.[0]]);
  offerTargets(chosen.to);
  element("marks").checked = chosen.marks;
  showMarks();
  listen();
  startAgain();
}

start();
