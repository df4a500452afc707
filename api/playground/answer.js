// One answer as it streams in: its text, its drafted tokens and its speed.

import { element } from "./dom.js";

const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

export class Answer {
  text = "";
  #content = element("div", { className: "text content" });
  #reasoning = element("div", { className: "text" });
  #reasoningBox = element(
    "details",
    { className: "reasoning", hidden: true, open: true },
    element("summary", {}, "Reasoning"),
    this.#reasoning,
  );
  #figures = element("ul", { className: "figures" });
  node = element(
    "article",
    { className: "answer", ariaLabel: "Answer", ariaBusy: "true" },
    this.#reasoningBox,
    this.#content,
    this.#figures,
  );

  // All that the model wrote, reasoning tags included, and the token of each UTF-16 unit.
  #rawText = "";
  #tokenAt = [];

  #sentAt = performance.now();
  #first = null;
  #last = null;
  #usage = null;
  #finishReason = null;

  get hasBegun() {
    return this.#first !== null;
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage;
    if (choice) {
      this.#last = { at: performance.now(), count: usage.completion_tokens };
      this.#first ??= this.#last;
      this.#finishReason = choice.finish_reason;
      this.#addText(choice);
    }
    this.#showFigures();
  }

  end() {
    this.#finishReason ??= "stopped";
    this.#showFigures();
    this.node.ariaBusy = "false";
  }

  #addText({ delta, tokens }) {
    for (const token of tokens ?? []) {
      this.#rawText += token.text;
      this.#tokenAt.push(...Array(token.text.length).fill(token));
    }
    const content = delta.content ?? "";
    if (delta.reasoning_content) {
      this.#reasoningBox.hidden = false;
      this.#write(this.#reasoning, delta.reasoning_content, this.#rawText.length - content.length);
    }
    this.#write(this.#content, content, this.#rawText.length);
    this.text += content;
  }

  /** The server drops reasoning tags and may hold text back, so a piece is looked up by text. */
  #write(parent, piece, rawEnd) {
    const start = this.#rawText.lastIndexOf(piece, rawEnd - piece.length);
    const tokenAt = (offset) => (start < 0 ? null : this.#tokenAt[start + offset]);
    for (let from = 0, to = 1; to <= piece.length; to++) {
      if (to < piece.length && tokenAt(to) === tokenAt(from)) continue;
      const text = piece.slice(from, to);
      parent.append(tokenAt(from)?.drafted ? element("span", { className: "drafted" }, text) : text);
      from = to;
    }
  }

  #showFigures() {
    const { completion_tokens: count, completion_tokens_wo_jump_forward: steps } = this.#usage;
    const details = this.#usage.completion_tokens_details;
    const accepted = details?.accepted_prediction_tokens;
    const drafted = accepted + details?.rejected_prediction_tokens;
    // From the first token on, so that the rate does not depend on the prompt's length.
    const seconds = (this.#last.at - this.#first.at) / 1000;
    const rate = seconds > 0 && (this.#last.count - this.#first.count) / seconds;
    const ending = ENDINGS[this.#finishReason];
    const items = [
      figure(duration(this.#first.at - this.#sentAt), "to first token"),
      rate && figure(rate.toFixed(1), "tokens/s"),
      steps && figure((count / steps).toFixed(2), "tokens/step"),
      figure(count, count === 1 ? "token" : "tokens"),
      drafted && figure(`${accepted} of ${drafted}`, "drafted tokens accepted"),
      ending && element("li", { className: "ending" }, ending),
    ];
    this.#figures.replaceChildren(...items.filter(Boolean));
  }
}

function figure(value, label) {
  return element("li", {}, element("b", {}, value), ` ${label}`);
}

function duration(milliseconds) {
  const rounded = Math.round(milliseconds);
  return rounded < 1000 ? `${rounded} ms` : `${(rounded / 1000).toFixed(2)} s`;
}
