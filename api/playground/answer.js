// One answer as it streams in: its text, its drafted tokens and its speed.

import { element } from "./dom.js";

const ENDINGS = {
  length: "Cut off at the token limit",
  stopped: "Stopped",
  interrupted: "Interrupted before the end",
};

export class Answer {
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
  #measures = []; // each is [value, label]

  /** An answer that was still streaming when it was saved comes back as interrupted. */
  static restore({ reasoning, content, measures, finishReason }) {
    const answer = new Answer();
    for (const piece of reasoning) answer.#reasoning.append(pieceNode(piece));
    for (const piece of content) answer.#content.append(pieceNode(piece));
    answer.#reasoningBox.hidden = reasoning.length === 0;
    answer.#measures = measures;
    answer.end(finishReason ?? "interrupted");
    return answer;
  }

  /** Null until the answer has begun. */
  snapshot() {
    if (!this.hasBegun) return null;
    return {
      reasoning: piecesOf(this.#reasoning),
      content: piecesOf(this.#content),
      measures: this.#measures,
      finishReason: this.#finishReason,
    };
  }

  get text() {
    return this.#content.textContent;
  }

  get hasBegun() {
    return this.#measures.length > 0;
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage;
    if (choice) {
      this.#last = { at: performance.now(), count: usage.completion_tokens };
      this.#first ??= this.#last;
      this.#finishReason = choice.finish_reason;
      this.#addText(choice);
    }
    this.#measures = this.#measure();
    this.#showFigures();
  }

  /** The server's own reason, if it came, stands. */
  end(reason) {
    this.#finishReason ??= reason;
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
  }

  /** The server drops reasoning tags and may hold text back, so a piece is looked up by text. */
  #write(parent, piece, rawEnd) {
    const start = this.#rawText.lastIndexOf(piece, rawEnd - piece.length);
    const tokenAt = (offset) => (start < 0 ? null : this.#tokenAt[start + offset]);
    for (let from = 0, to = 1; to <= piece.length; to++) {
      if (to < piece.length && tokenAt(to) === tokenAt(from)) continue;
      parent.append(pieceNode({ text: piece.slice(from, to), drafted: tokenAt(from)?.drafted }));
      from = to;
    }
  }

  #measure() {
    const { completion_tokens: count, completion_tokens_wo_jump_forward: steps } = this.#usage;
    const details = this.#usage.completion_tokens_details;
    const accepted = details?.accepted_prediction_tokens;
    const drafted = accepted + details?.rejected_prediction_tokens;
    // From the first token on, so that the rate does not depend on the prompt's length.
    const seconds = (this.#last.at - this.#first.at) / 1000;
    const rate = seconds > 0 && (this.#last.count - this.#first.count) / seconds;
    return [
      [duration(this.#first.at - this.#sentAt), "to first token"],
      rate && [rate.toFixed(1), "tokens/s"],
      steps && [(count / steps).toFixed(2), "tokens/step"],
      [count, count === 1 ? "token" : "tokens"],
      drafted && [`${accepted} of ${drafted}`, "drafted tokens accepted"],
    ].filter(Boolean);
  }

  #showFigures() {
    this.#figures.replaceChildren(...this.#measures.map(figure));
    const ending = ENDINGS[this.#finishReason];
    if (ending) this.#figures.append(element("li", { className: "ending" }, ending));
  }
}

function pieceNode({ text, drafted }) {
  return drafted ? element("span", { className: "drafted" }, text) : text;
}

function piecesOf(parent) {
  return [...parent.childNodes].map((node) => ({
    text: node.textContent,
    drafted: node.className === "drafted",
  }));
}

function figure([value, label]) {
  return element("li", {}, element("b", {}, value), ` ${label}`);
}

function duration(milliseconds) {
  const rounded = Math.round(milliseconds);
  return rounded < 1000 ? `${rounded} ms` : `${(rounded / 1000).toFixed(2)} s`;
}
