// Prompts and model output reach the page only through textContent and append, so they are never markup.

const REFRESH_MS = 3000;
const NO_CHALLENGER = "There is no challenger. One appears when a new version is not promoted.";

const element = (id) => document.getElementById(id);
const cards = new Map();
let models = new Map();
let apiKey = ""; // kept in memory only
let running = null; // the AbortController of the requests in flight

async function call(path, options = {}) {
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

const explain = (error) => (error instanceof TypeError ? "The server does not answer." : error.message);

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

function write(card, parts) {
  for (const [name, text] of Object.entries(parts)) card.querySelector(`.${name}`).textContent = text;
}

function newCard(name) {
  const card = element("card").content.firstElementChild.cloneNode(true);
  card.dataset.model = card.querySelector("h2").textContent = name;
  cards.set(name, card);
  return card;
}

function showModels() {
  const paired = models.has("champion") ? ["champion", "challenger"] : [];
  const names = [...new Set([...paired, ...models.keys()])];
  if (names.join("\n") !== [...cards.keys()].join("\n")) {
    const kept = new Map(cards);
    cards.clear();
    for (const name of names) cards.set(name, kept.get(name) ?? newCard(name));
    element("models").replaceChildren(...cards.values());
  }
  for (const [name, card] of cards) {
    // A card that shows text goes on naming the weights that wrote it.
    if (card.classList.contains("answered")) continue;
    const model = models.get(name);
    card.classList.toggle("absent", !model);
    const ready = model?.erased ? "Ready. Marked erased: it may recite erased documents." : "Ready";
    write(card, { weights: model && model.weights !== name ? model.weights : "", summary: model ? ready : NO_CHALLENGER });
  }
  element("go").disabled = running !== null || models.size === 0;
  element("stop").disabled = running === null;
}

async function refresh() {
  try {
    const listing = await (await call("v1/models")).json();
    models = new Map(listing.data.map((model) => [model.id, model]));
    element("unlock").hidden = true;
    element("notice").textContent = models.size ? "" : "No model is loaded yet. It will appear here when it is.";
  } catch (error) {
    element("notice").textContent = explain(error);
  }
  showModels();
}

async function complete(name, settings, signal) {
  const card = cards.get(name);
  const began = performance.now();
  let ending = "";
  card.classList.remove("absent");
  card.classList.add("answered");
  write(card, { prompt: settings.prompt, summary: "Writing…" });
  try {
    const body = JSON.stringify({ ...settings, model: name, stream: true, stream_options: { include_usage: true } });
    for await (const event of events(await call("v1/completions", { method: "POST", body, signal }))) {
      write(card, { weights: event.model === name ? "" : event.model });
      for (const choice of event.choices) {
        card.querySelector(".completion").append(choice.text);
        ending = choice.finish_reason === "stop" ? "ended its text" : "reached max tokens";
      }
      if (event.usage) {
        const seconds = ((performance.now() - began) / 1000).toFixed(1);
        write(card, { summary: `${event.usage.completion_tokens} tokens in ${seconds} s · ${ending} · seed ${settings.seed}` });
      }
    }
  } catch (error) {
    write(card, { summary: signal.aborted ? "Stopped" : explain(error) });
    card.querySelector(".summary").classList.toggle("failed", !signal.aborted);
  }
}

element("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (element("go").disabled) return;
  const number = (id) => element(id).valueAsNumber;
  const settings = {
    prompt: element("prompt").value,
    max_tokens: number("max-tokens"),
    temperature: number("temperature"),
    top_p: number("top-p"),
    seed: element("seed").value === "" ? Math.floor(Math.random() * 1e6) : number("seed"),
  };
  running = new AbortController();
  for (const card of cards.values()) {
    card.classList.remove("answered");
    card.querySelector(".summary").classList.remove("failed");
    write(card, { prompt: "", completion: "" });
  }
  showModels();
  await Promise.all([...models.keys()].map((name) => complete(name, settings, running.signal)));
  running = null;
  showModels();
});

element("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("ask").requestSubmit();
});
element("stop").addEventListener("click", () => running?.abort());
element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = element("key").value.trim();
  refresh();
});

refresh();
setInterval(() => document.hidden || refresh(), REFRESH_MS);
