// Requests to the server, whose answers are lines of JSON.

// A working server sends a line every second.
const SILENCE_MS = 10_000;
// In bytes a millisecond: the slowest upload that is waited for.
const SLOWEST_UPLOAD = 20;

// An error that `isTemporary` is worth another try.
const temporary = (message) => Object.assign(new Error(`${message} Trying again…`), { isTemporary: true });
export const noAnswer = () => temporary("The server is not answering.");
export const asSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

// Yields each line of the response. `size` is the body's.
export async function* ask(path, { body, signal, size = 0 } = {}) {
  const frozen = new AbortController();
  let timer = setTimeout(() => frozen.abort(), SILENCE_MS + size / SLOWEST_UPLOAD);
  let response, refusal;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: typeof body === "string" ? { "Content-Type": "application/json" } : {},
      body,
      signal: AbortSignal.any([frozen.signal, ...(signal ? [signal] : [])]),
    });
    for await (const chunk of chunksOf(response)) {
      clearTimeout(timer);
      timer = setTimeout(() => frozen.abort(), SILENCE_MS);
      for (const line of chunk) {
        const answer = JSON.parse(line);
        if (!response.ok || answer.error) {
          refusal = typeof answer.error === "string" && answer.error;
          throw new Error("refused");
        }
        yield answer;
      }
    }
    if (!response.ok) throw new Error("refused");
  } catch {
    throw errorFor(response?.status ?? 0, refusal);
  } finally {
    clearTimeout(timer);
  }
}

// A proxy's refusal has no message of ours.
function errorFor(status, refusal) {
  if (status === 429) return temporary("The server is busy.");
  if (status === 500) return temporary("The server failed.");
  if (status > 500) return noAnswer();
  if (refusal) return new Error(asSentence(refusal));
  if (status === 413) return new Error("This is too large for the server.");
  return status >= 400 ? new Error(`The request was refused with status ${status}.`) : noAnswer();
}

// Yields the lines that each chunk completes.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines;
  }
  if (rest) yield [rest];
}
