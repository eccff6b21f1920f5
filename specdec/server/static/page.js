// The page sends its whole text, with the model's outputs for the sentences of the last one. The
// server finds the sentences, and decodes only those that are new.

const SUMMARY = "summary";
const RETRY_MS = 2000;
// A summary takes too long to redo at each key.
const SUMMARY_DELAY_MS = 400;

const element = (id) => document.getElementById(id);
const [source, output] = [element("source"), element("output")];
const [from, to] = [element("source-language"), element("target-language")];

let about;
// The model's outputs, by keys that the server makes.
let memory = {};
// The request that is under way: its `text`, its `controller`, and whether it `isLong`.
let running;
let timer;

function update() {
  clearTimeout(timer);
  output.classList.add("stale");
  output.ariaBusy = "true";
  // A short request goes on, as its result is the best hint for the next.
  if (running && !running.isLong) return;
  stop();
  if (to.value === SUMMARY) timer = setTimeout(send, SUMMARY_DELAY_MS);
  else send();
}

function stop() {
  running?.controller.abort();
  running = null;
}

async function send() {
  const request = { text: source.value, controller: new AbortController(), isLong: to.value === SUMMARY };
  const { signal } = (running = request).controller;
  let problem;
  try {
    await (request.text ? work(request) : show({ runs: [], warnings: [] }));
  } catch (error) {
    problem = error;
  }
  if (signal.aborted) return;
  stop();
  if (request.text !== source.value) return update();
  showProblem(problem);
  if (problem?.isTemporary) return (timer = setTimeout(send, RETRY_MS));
  if (problem) show({ runs: [], warnings: [] });
  output.classList.remove("stale");
  output.ariaBusy = "false";
}

// It returns once the whole result is shown, or the text has changed during the previews.
async function work(request) {
  const languages = to.value === SUMMARY ? { summarize: true } : { source: from.value, target: to.value };
  const fields = { q: request.text, api_key: element("key").value, ...languages };
  const withMemory = JSON.stringify({ ...fields, memory });
  const body = new Blob([withMemory]).size <= about.maxBody ? withMemory : JSON.stringify(fields);
  const began = performance.now();
  for await (const result of ask("page/work", { method: "POST", body, signal: request.controller.signal })) {
    memory = result.isPreview ? Object.assign(memory, result.memory) : result.memory;
    if (result.isPreview && request.text !== source.value) return;
    show(result, result.isPreview && request.isLong);
    showFigures(result, performance.now() - began);
    if (!result.isPreview) return;
    request.isLong = true;
    output.classList.remove("stale");
    showProblem();
  }
  throw noAnswer();
}

// An error that `isTemporary` is worth another try.
const noAnswer = () => Object.assign(new Error("The server is not answering. Trying again…"), { isTemporary: true });

// Yields each line of the response, as JSON.
async function* ask(path, options) {
  let response, refusal;
  try {
    response = await fetch(path, { ...options, headers: { "Content-Type": "application/json" } });
    for await (const line of linesOf(response)) {
      const body = JSON.parse(line);
      if ((refusal = body.error)) break;
      yield body;
    }
  } catch {
    throw noAnswer();
  }
  if (refusal) throw Object.assign(new Error(asSentence(refusal)), { isTemporary: response.status === 429 });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines;
  }
  if (rest) yield rest;
}

const asSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function made(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function show({ runs, warnings }, goesOn) {
  const spans = document.createDocumentFragment();
  for (const [text, drafted, flagged] of runs) {
    spans.append(made("span", `${drafted ? "drafted" : ""} ${flagged ? "flagged" : ""}`, text));
  }
  const list = element("warnings");
  const earlier = goesOn ? [...list.children].map((item) => item.textContent) : [];
  const sentences = new Set([...earlier, ...warnings.map(asSentence)]);
  list.replaceChildren(...[...sentences].map((text) => made("li", "", text)));
  if (goesOn) output.append(spans);
  else output.replaceChildren(spans);
}

function showFigures({ tokens, passes }, milliseconds) {
  const work = passes ? ` · ${tokens} tokens in ${passes} ${passes > 1 ? "passes" : "pass"}` : "";
  element("figures").textContent = `${Math.round(milliseconds)} ms${work}`;
}

function showProblem(error) {
  Object.assign(element("problem"), { textContent: error?.message ?? "", hidden: !error });
}

function showTargets() {
  const wanted = to.value || about.target;
  const targets = about.languages.find((each) => each.code === from.value)?.targets ?? [];
  const options = about.languages.filter((each) => targets.includes(each.code)).map(asOption);
  if (about.hasOneTask) options.push(new Option("Translation", ""));
  to.replaceChildren(...options, ...(about.summarizes ? [new Option("Summary", SUMMARY)] : []));
  if ([...to.options].some((option) => option.value === wanted)) to.value = wanted;
}

const asOption = ({ name, code }) => new Option(name, code);

function startAgain() {
  stop();
  memory = {};
  show({ runs: [], warnings: [] });
  output.lang = to.value === SUMMARY ? "" : to.value;
  update();
}

async function copy() {
  const button = element("copy");
  getSelection().selectAllChildren(output);
  // Plain HTTP to another machine has no clipboard API.
  await (navigator.clipboard?.writeText(output.textContent) ?? document.execCommand("copy"));
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

async function start() {
  try {
    about = (await ask("page/about").next()).value;
    if (!about) throw noAnswer();
  } catch (error) {
    showProblem(error);
    return setTimeout(start, RETRY_MS);
  }
  element("model").textContent = about.model;
  element("key-field").hidden = !about.needsKey;
  const sources = about.languages.filter((each) => each.targets.length);
  from.replaceChildren(...(sources.length ? sources.map(asOption) : [new Option("Text", "")]));
  const first = about.source ?? "en";
  if (sources.some((each) => each.code === first)) from.value = first;
  showTargets();

  source.addEventListener("input", update);
  from.addEventListener("change", () => (showTargets(), startAgain()));
  to.addEventListener("change", startAgain);
  element("key").addEventListener("change", () => (stop(), update()));
  element("copy").addEventListener("click", copy);
  element("marks").addEventListener("change", ({ target }) => output.classList.toggle("marked", target.checked));
  startAgain();
}

start();
