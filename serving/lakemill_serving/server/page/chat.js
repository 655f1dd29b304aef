// The chat view. Each model has a conversation of its own: the same questions, and its own answers.

import { element, stream } from "./client.js";

const conversations = new WeakMap(); // by card

function addTurn(card, role, text) {
  const turn = document.createElement("li");
  turn.className = role;
  turn.dir = "auto";
  turn.textContent = text;
  card.querySelector(".turns").append(turn);
  return turn;
}

export function forget(card) {
  conversations.delete(card);
  card.querySelector(".turns").replaceChildren();
}

export async function answer(card, { prompt, ...request }, signal, onModel) {
  const earlier = conversations.get(card) ?? [];
  const asked = { role: "user", content: prompt };
  const system = element("system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...earlier, asked];
  const [question, reply] = [addTurn(card, "user", prompt), addTurn(card, "assistant", "")];
  try {
    return await stream("v1/chat/completions", { ...request, messages }, signal, onModel, (choice) => {
      reply.append(choice.delta.content);
      reply.parentElement.scrollTop = reply.parentElement.scrollHeight;
    });
  } finally {
    if (reply.textContent) {
      conversations.set(card, [...earlier, asked, { role: "assistant", content: reply.textContent }]);
    } else {
      question.classList.add("unanswered"); // and it is no part of what the model reads next
      reply.remove();
    }
  }
}
