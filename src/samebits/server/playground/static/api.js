// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

let key = ""; // Only in memory: it is gone with the tab.

export function setKey(value) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(value));
}

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, { headers, ...options }).catch(explain("The server cannot be reached."));
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may not be JSON.
  const reason = body?.error?.message ?? response.statusText;
  throw new ServerError(`The server answered ${response.status}: ${reason}`, response.status);
}

/** A browser says little about a network failure, and each in other words. */
const explain = (message) => (error) => {
  throw error.name === "AbortError" ? error : new ServerError(message);
};

export async function get(path) {
  return (await call(path)).json();
}

/** Yields the chunks of a streamed answer, and throws unless the server says that it is whole. */
export async function* stream(body, signal) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal });
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(`The answer failed: ${chunk.error.message}`);
    yield chunk;
  }
  throw new ServerError(CUT);
}

const CUT = "The connection ended before the answer did.";

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(explain(CUT));
    if (done) return;
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    yield* parts.filter((part) => part.startsWith("data: ")).map((part) => part.slice("data: ".length));
  }
}
