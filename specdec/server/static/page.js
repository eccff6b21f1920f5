// The text is a list of sentences. An edit keeps those that are the same, and sends each other
// one with the translation that stood in its place, as a hint.

const SUMMARY = "summary";
const MOST_AT_ONCE = 4;
const RETRY_MS = 2000;
// A summary takes too long to redo at each key.
const SUMMARY_DELAY_MS = 400;
// The browser's segmenter may be wrong after these: an abbreviation, an ordinal, a wrapped line.
// So the text goes on, and the server finds the sentences in it.
const DOUBTFUL_END = /(?:^|[\s(.])(?:\p{Lu}\p{L}{0,3}|\p{L}|\d+|vs)\. $|[\p{L}\d,;-] ?\n$/u;

const element = (id) => document.getElementById(id);
const [source, output] = [element("source"), element("output")];
const [from, to] = [element("source-language"), element("target-language")];

let about;
// Each has its `text`, the `gap` after it, its latest `result`, whether that `isFresh`, and any `error`.
let sentences = [];
let running = 0;
let timer, retryTimer;

function split(text) {
  if (to.value === SUMMARY) return [text];
  const pieces = [];
  for (const { segment } of new Intl.Segmenter("en", { granularity: "sentence" }).segment(text)) {
    if (DOUBTFUL_END.test(pieces.at(-1)?.slice(-9) ?? "")) pieces[pieces.length - 1] += segment;
    else pieces.push(segment);
  }
  return pieces;
}

function update() {
  const before = sentences;
  const known = new Map(before.filter((each) => each.isFresh).map((each) => [each.text, each]));
  const pieces = split(source.value);
  const texts = new Set(pieces.map((piece) => piece.trimEnd()));
  const replaced = before.filter((each) => !each.isFresh || !texts.has(each.text));
  sentences = pieces.map((piece) => {
    const text = piece.trimEnd();
    const gap = piece.slice(text.length);
    if (!text) return { text, gap, isFresh: true };
    if (known.has(text)) return { ...known.get(text), gap };
    // A request that is under way goes on, as its result is the best hint for the next.
    return Object.assign(replaced.shift() ?? {}, { text, gap, isFresh: false, error: null });
  });
  for (const each of to.value === SUMMARY ? before : replaced) each.controller?.abort();
  render();
  clearTimeout(timer);
  if (to.value === SUMMARY) timer = setTimeout(sendWaiting, SUMMARY_DELAY_MS);
  else sendWaiting();
}

function sendWaiting() {
  if (sentences.some((each) => each.error?.isTemporary)) return;
  for (const each of sentences) {
    if (running < MOST_AT_ONCE && !each.isFresh && !each.controller && !each.error) send(each);
  }
}

async function send(sentence) {
  const { text } = sentence;
  const { signal } = (sentence.controller = new AbortController());
  const languages = to.value === SUMMARY ? { summarize: true } : { source: from.value, target: to.value };
  const began = performance.now();
  running++;
  try {
    const body = { q: text, hint: textOf(sentence), api_key: element("key").value, ...languages };
    const result = await ask("page/work", { method: "POST", body: JSON.stringify(body), signal });
    Object.assign(sentence, { result, isFresh: sentence.text === text });
    showFigures(result, performance.now() - began);
  } catch (error) {
    if (!signal.aborted && sentence.text === text) sentence.error = error;
    if (sentence.error?.isTemporary) {
      clearTimeout(retryTimer);
      retryTimer = setTimeout(retry, RETRY_MS);
    }
  }
  running--;
  sentence.controller = null;
  render();
  if (!signal.aborted || to.value !== SUMMARY) sendWaiting();
  else timer = setTimeout(sendWaiting, SUMMARY_DELAY_MS);
}

function retry() {
  for (const each of sentences) each.error = null;
  sendWaiting();
}

// An error that `isTemporary` is worth another try.
async function ask(path, options) {
  let response, body;
  try {
    response = await fetch(path, { ...options, headers: { "Content-Type": "application/json" } });
    body = await response.json();
  } catch {
    throw Object.assign(new Error("The server is not answering. Trying again…"), { isTemporary: true });
  }
  if (!response.ok) throw Object.assign(new Error(asSentence(body.error)), { isTemporary: response.status === 429 });
  return body;
}

const textOf = (sentence) => (sentence.result?.runs ?? []).map(([text]) => text).join("");
const asSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function made(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function render() {
  const shown = sentences.flatMap(({ result, isFresh, gap, error }, index) => {
    const isLost = error && !error.isTemporary;
    const runs = ((!isLost && result?.runs) || []).map(([text, drafted]) => made("span", drafted ? "drafted" : "", text));
    const state = !isFresh ? "stale" : result?.warnings.length ? "flagged" : "";
    // Chinese has no space between sentences, and other languages need one.
    const needsSpace = index < sentences.length - 1 && /[.!?]$/.test(textOf({ result }));
    return [made("span", state, ...runs), gap || (needsSpace ? " " : "")];
  });
  output.replaceChildren(...shown);
  showProblem(sentences.find((each) => each.error)?.error);
  output.ariaBusy = String(sentences.some((each) => !each.isFresh));
  const warnings = new Set(sentences.flatMap((each) => (each.isFresh && each.result?.warnings) || []));
  element("warnings").replaceChildren(...[...warnings].map((text) => made("li", "", asSentence(text))));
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
  for (const each of sentences) each.controller?.abort();
  sentences = [];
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
    about = await ask("page/about");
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
  element("key").addEventListener("change", retry);
  element("copy").addEventListener("click", copy);
  element("marks").addEventListener("change", ({ target }) => output.classList.toggle("marked", target.checked));
  startAgain();
}

start();
