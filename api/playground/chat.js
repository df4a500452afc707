// The conversation: sends each turn, and hands it back to the composer if it fails.

import { Answer } from "./answer.js";
import { fetchModelName, streamChat } from "./client.js";
import { byId, element, thumbnail } from "./dom.js";
import { PictureTray } from "./pictures.js";
import { apiKey, focusSetting, readSettings } from "./settings.js";

const message = byId("message");
const scroller = byId("scroller");
const tray = new PictureTray(showError);
let history = [];
let running = null; // the AbortController of the turn in progress

async function send() {
  if (running) return;
  clearError();
  try {
    const settings = readSettings();
    setRunning(new AbortController());
    const pictures = await tray.take();
    const text = message.value;
    if (!text.trim() && pictures.length === 0) return;
    message.value = "";
    await runTurn({ text, pictures }, settings, running.signal);
  } catch (error) {
    showError(error);
  } finally {
    setRunning(null);
  }
}

async function runTurn(draft, settings, signal) {
  const earlier = history; // New chat may replace it before this turn ends
  const question = { role: "user", content: contentParts(draft) };
  const answer = new Answer();
  const turn = element("div", { className: "turn" }, questionNode(draft), answer.node);
  byId("turns").append(turn);
  scroller.scrollTop = scroller.scrollHeight;
  try {
    const body = { ...settings, messages: [...earlier, question] };
    for await (const chunk of streamChat(body, apiKey(), signal)) {
      followingTheEnd(() => answer.add(chunk));
    }
  } catch (error) {
    const keepsPartialAnswer = signal.aborted && answer.hasBegun;
    if (!keepsPartialAnswer) {
      turn.remove();
      restore(draft);
      if (signal.aborted) return;
      throw error;
    }
  }
  followingTheEnd(() => answer.end());
  earlier.push(question, { role: "assistant", content: answer.text });
}

function contentParts({ text, pictures }) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function questionNode({ text, pictures }) {
  return element(
    "article",
    { className: "question", ariaLabel: "Your message" },
    element("div", { className: "pictures" }, ...pictures.map(thumbnail)),
    element("div", { className: "text" }, text),
  );
}

/** Goes in front of whatever was typed or attached in the meantime. */
function restore({ text, pictures }) {
  message.value = [text, message.value].filter(Boolean).join("\n");
  tray.putBack(pictures);
}

/** Keeps the newest text in view, unless the reader has scrolled up. */
function followingTheEnd(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  // A button that is hidden drops the keyboard's focus.
  if (document.activeElement.matches("#send, #stop")) message.focus();
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
}

function newChat() {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
  clearError();
  message.focus();
}

function showError(error) {
  let text = error.message;
  if (error.status === 401) {
    text = apiKey() ? "The server refused this API key." : "This server needs an API key.";
    focusSetting("api-key");
  }
  byId("error").textContent = text;
}

function clearError() {
  byId("error").textContent = "";
}

async function showModelName() {
  try {
    byId("model").textContent = await fetchModelName(apiKey());
  } catch (error) {
    showError(error);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", newChat);
byId("api-key").addEventListener("change", () => {
  clearError();
  showModelName();
});

// The same width as in style.css, under which the panel lies above the chat.
const narrow = matchMedia("(max-width: 52rem)");
const foldPanel = () => (byId("panel").open = !narrow.matches);
narrow.addEventListener("change", foldPanel);
foldPanel();
showModelName();
