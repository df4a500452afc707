// The conversation: sends each turn, and hands it back to the composer if no answer begins.

import { Answer } from "./answer.js";
import { asContentPart, pageRange } from "./attachments.js";
import { fetchModelName, streamChat } from "./client.js";
import { byId, element } from "./dom.js";
import { DRAFT, clearError, clearErrorOf, showError } from "./errors.js";
import { preview, releasePreviewsExcept } from "./previews.js";
import { followTheEnd } from "./scrolling.js";
import {
  SettingError,
  apiKey,
  fieldOf,
  readSettings,
  restoreSettings,
  settingsSnapshot,
} from "./settings.js";
import { ChatStorage } from "./storage.js";
import { Tray } from "./tray.js";

const TOO_LARGE = "Each request carries every file of the chat: remove one, or press New chat.";

const message = byId("message");
const storage = new ChatStorage(snapshot);
const tray = new Tray(() => {
  releaseUnusedPreviews();
  storage.save();
});
let turns = []; // each is {question: {text, attachments}, answer, node}
let running = null; // the AbortController of the turn in progress

async function send() {
  if (running) return;
  clearError();
  storage.dismissLoadWarning();
  setRunning(new AbortController());
  try {
    await Promise.all([restored, tray.finishReading()]);
    const settings = readSettings();
    const question = { text: message.value, attachments: tray.attachments };
    if (!question.text.trim() && question.attachments.length === 0) return;
    const turn = addTurn(question, new Answer());
    message.value = "";
    tray.show([]);
    await runTurn(turn, settings, running.signal);
  } catch (error) {
    report(error);
    if (error instanceof SettingError) error.field.focus();
  } finally {
    setRunning(null);
    storage.save();
  }
}

async function runTurn(turn, settings, signal) {
  const { question, answer } = turn;
  const messages = turns.flatMap(asMessages).slice(0, -1);
  try {
    for await (const chunk of streamChat({ ...settings, messages }, apiKey(), signal)) {
      answer.add(chunk);
      storage.saveSoon();
    }
    answer.end("interrupted");
  } catch (error) {
    if (answer.hasBegun) {
      answer.end(signal.aborted ? signal.reason : "interrupted");
    } else {
      turn.node.remove();
      turns = turns.filter((other) => other !== turn);
      handBack(question);
    }
    if (!signal.aborted) throw error;
  }
}

function addTurn(question, answer) {
  const questionNode = element(
    "article",
    { className: "question", ariaLabel: "Your message" },
    element("div", { className: "attachments" }, ...question.attachments.map(sentPreview)),
    element("div", { className: "text" }, question.text),
  );
  const node = element("div", { className: "turn" }, questionNode, answer.node);
  turns.push({ question, answer, node });
  byId("turns").append(node);
  followTheEnd();
  return turns.at(-1);
}

function sentPreview(attachment) {
  const node = preview(attachment);
  const pages = pageRange(attachment);
  if (pages) node.querySelector("figcaption").append(element("small", {}, `Pages: ${pages}`));
  return node;
}

function releaseUnusedPreviews() {
  const holders = [...turns.map(({ question }) => question), tray];
  releasePreviewsExcept(holders.flatMap(({ attachments }) => attachments));
}

function asMessages({ question: { text, attachments }, answer }) {
  const parts = attachments.map(asContentPart);
  return [
    { role: "user", content: text ? [...parts, { type: "text", text }] : parts },
    { role: "assistant", content: answer.text },
  ];
}

/** Goes in front of whatever was typed or attached in the meantime. */
function handBack({ text, attachments }) {
  message.value = [text, message.value].filter(Boolean).join("\n");
  tray.show([...attachments, ...tray.attachments]);
}

function snapshot() {
  return {
    settings: settingsSnapshot(),
    turns: turns.map(({ question, answer }) => ({ question, answer: answer.snapshot() })),
    draft: { text: message.value, attachments: tray.attachments },
  };
}

function restore(chat) {
  restoreSettings(chat.settings);
  handBack(chat.draft);
  for (const { question, answer } of chat.turns) {
    if (answer) addTurn(question, Answer.restore(answer));
    else handBack(question);
  }
}

/** Send and Stop each have a place of their own, so that a click never lands on the other. */
function setRunning(controller) {
  running = controller;
  // A button that is hidden or disabled drops the keyboard's focus.
  if (document.activeElement.matches("#send, #stop")) message.focus();
  byId("send").disabled = running !== null;
  byId("stop").hidden = running === null;
}

const stop = () => running?.abort("stopped");

async function newChat() {
  await restored;
  stop();
  turns = [];
  byId("turns").replaceChildren();
  releaseUnusedPreviews();
  clearError();
  storage.startAfresh();
  message.focus();
}

function report(error) {
  const [path, index, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  // A refused question is back in the tray, in front of any newer attachments.
  const attachment = (turns[index / 2]?.question ?? tray).attachments[part];
  if (error.status === 401) {
    showError(error.message, byId("api-key"));
  } else if (attachment) {
    showError(error.message.split(path).join(attachment.name), tray.itemOf(attachment));
  } else if (error.status === 413) {
    showError(`${error.message}\n${TOO_LARGE}`, DRAFT);
  } else {
    const blamesDraft = error.param?.startsWith("messages");
    showError(error.message, error.field ?? fieldOf(error.param) ?? (blamesDraft ? DRAFT : null));
  }
}

async function showModelName() {
  const key = apiKey();
  try {
    byId("model").textContent = await fetchModelName(key);
  } catch (error) {
    if (key === apiKey()) report(error);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
});
document.addEventListener("input", ({ target }) => {
  clearErrorOf(target === message ? DRAFT : target);
  storage.saveSoon();
});
// A double click is one action, whichever button has moved under its second click.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
// Keeps the caret in the message box.
byId("actions").addEventListener("mousedown", (event) => event.preventDefault());
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", newChat);
byId("api-key").addEventListener("change", showModelName);
addEventListener("pagehide", () => running?.abort("interrupted"));

// The same width as in style.css, under which the panel lies above the chat.
const narrow = matchMedia("(max-width: 52rem)");
const foldPanel = () => (byId("panel").open = !narrow.matches);
narrow.addEventListener("change", foldPanel);
foldPanel();

const restored = storage.load(restore);
restored.then(showModelName);
