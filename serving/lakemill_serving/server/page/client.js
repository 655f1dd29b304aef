// Asking the server, and reading its streams.

export const element = (id) => document.getElementById(id);

let apiKey = ""; // kept in memory only

export function useKey(key) {
  apiKey = key;
}

export async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    element("unlock").hidden = false;
    throw new Error(apiKey ? "The server refused that API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const explain = (error) => (error instanceof TypeError ? "The server does not answer." : error.message);

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n\n");
    pending = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the text did.");
}

// Streams one answer into `onChoice`, and names its weights to `onModel`. Returns a line that sums it up.
export async function stream(path, request, signal, onModel, onChoice) {
  const began = performance.now();
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  let ending = "";
  let tokens = 0;
  for await (const event of events(await call(path, { method: "POST", body, signal }))) {
    onModel(event.model === request.model ? "" : event.model);
    for (const choice of event.choices) {
      onChoice(choice);
      ending = choice.finish_reason === "stop" ? "ended its text" : "reached max tokens";
    }
    tokens = event.usage?.completion_tokens ?? tokens;
  }
  return `${tokens} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s · ${ending} · seed ${request.seed}`;
}
