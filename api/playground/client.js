// Talks to the server. Paths are relative, so the page also works under a proxy's prefix.

export class ServerError extends Error {
  constructor(message, status, param) {
    super(message);
    this.status = status;
    this.param = param; // the request's field that is at fault
  }
}

export async function fetchModelName(apiKey) {
  const response = await request("v1/models", apiKey);
  return (await response.json()).data[0].id;
}

/** Yields the chunks of a chat completion. Aborting the signal ends it on the server too. */
export async function* streamChat(body, apiKey, signal) {
  const response = await request("v1/chat/completions", apiKey, {
    method: "POST",
    signal,
    body: toJson({
      ...body,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true, include_tokens: true },
    }),
  });
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(`The answer broke off: ${chunk.error.message}`);
    yield chunk;
  }
  throw new ServerError("The connection closed before the answer ended.");
}

function toJson(body) {
  try {
    return JSON.stringify(body);
  } catch {
    // Several large videos can pass the browser's limit for the length of a string.
    throw new ServerError("The request is too large for the browser to send.", 413);
  }
}

async function request(path, apiKey, options = {}) {
  if (/[^ -~]/.test(apiKey)) {
    throw new ServerError("An API key can hold only ASCII characters.", 401);
  }
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const text = apiKey ? "The server refused this API key." : "This server needs an API key.";
    throw new ServerError(text, 401);
  }
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  const reason = body?.error?.message ?? response.statusText;
  const text = `The server answered ${response.status}: ${reason}`;
  throw new ServerError(text, response.status, body?.error?.param);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}
