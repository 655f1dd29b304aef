// Prompts and model output reach the page only through textContent and append, so they are never markup.

import { answer, forget } from "./chat.js";
import { call, element, explain, stream, useKey } from "./client.js";

const REFRESH_MS = 3000;
const NO_CHALLENGER = "There is no challenger. One appears when a new version is not promoted.";
const CANNOT_CHAT = "It has no chat template, so it only continues text.";
const USUAL_TOKENS = { text: 64, chat: 256 };

const cards = new Map();
let models = new Map();
let running = null; // the AbortController of the requests in flight
let view = null; // "text" or "chat", once the models are known
let tokensChosen = false; // by the user

const askable = () => [...models.values()].filter((model) => view !== "chat" || model.chat);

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
    const summary = !model ? NO_CHALLENGER : view === "chat" && !model.chat ? CANNOT_CHAT : ready;
    write(card, { weights: model && model.weights !== name ? model.weights : "", summary });
  }
  element("go").disabled = running !== null || askable().length === 0;
  element("stop").disabled = running === null;
  for (const id of ["clear", "view-text", "view-chat"]) element(id).disabled = running !== null;
  if (!tokensChosen && askable().length) {
    // Half of a short context is left for the prompt.
    const limits = askable().flatMap((model) => [Math.max(model.context_length >> 1, 1), model.max_tokens]);
    element("max-tokens").value = Math.min(USUAL_TOKENS[view], ...limits);
  }
}

function clearCards() {
  for (const card of cards.values()) {
    card.classList.remove("answered");
    card.querySelector(".summary").classList.remove("failed");
    write(card, { prompt: "", completion: "" });
    forget(card);
  }
  showModels();
}

function showView(name) {
  view = document.body.dataset.view = name;
  for (const each of ["text", "chat"]) element(`view-${each}`).setAttribute("aria-pressed", each === name);
  element("go").textContent = name === "chat" ? "Send" : "Generate";
  element("prompt-label").textContent = name === "chat" ? "Message" : "Prompt";
  element("prompt").placeholder = name === "chat" ? "Ask a question" : "Once upon a time";
  element("prompt").rows = name === "chat" ? 2 : 4;
  clearCards();
}

async function refresh() {
  try {
    const listing = await (await call("v1/models")).json();
    models = new Map(listing.data.map((model) => [model.id, model]));
    if (view === null && models.size) showView(listing.data[0].chat ? "chat" : "text");
    element("unlock").hidden = true;
    element("notice").textContent = models.size ? "" : "No model is loaded yet. It will appear here when it is.";
  } catch (error) {
    element("notice").textContent = explain(error);
  }
  showModels();
}

function complete(card, request, signal, onModel) {
  write(card, { prompt: request.prompt });
  return stream("v1/completions", request, signal, onModel, (choice) => card.querySelector(".completion").append(choice.text));
}

async function ask(name, settings, signal) {
  const card = cards.get(name);
  card.classList.remove("absent");
  card.classList.add("answered");
  card.querySelector(".summary").classList.remove("failed");
  write(card, { summary: "Writing…" });
  try {
    const request = { ...settings, model: name };
    const onModel = (weights) => write(card, { weights });
    write(card, { summary: await (view === "chat" ? answer : complete)(card, request, signal, onModel) });
  } catch (error) {
    write(card, { summary: signal.aborted ? "Stopped" : explain(error) });
    card.querySelector(".summary").classList.toggle("failed", !signal.aborted);
  }
}

element("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (element("go").disabled || (view === "chat" && !element("prompt").value.trim())) return;
  const number = (id) => element(id).valueAsNumber;
  const settings = {
    prompt: element("prompt").value,
    max_tokens: number("max-tokens"),
    temperature: number("temperature"),
    top_p: number("top-p"),
    seed: element("seed").value === "" ? Math.floor(Math.random() * 1e6) : number("seed"),
  };
  running = new AbortController();
  if (view === "chat") element("prompt").value = "";
  else clearCards();
  showModels();
  await Promise.all(askable().map((model) => ask(model.id, settings, running.signal)));
  running = null;
  showModels();
});

element("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (view === "chat" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  element("ask").requestSubmit();
});
element("max-tokens").addEventListener("focus", () => (tokensChosen = true));
element("stop").addEventListener("click", () => running?.abort());
element("clear").addEventListener("click", clearCards);
for (const name of ["text", "chat"]) element(`view-${name}`).addEventListener("click", () => showView(name));
element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(element("key").value.trim());
  refresh();
});

refresh();
setInterval(() => document.hidden || refresh(), REFRESH_MS);
