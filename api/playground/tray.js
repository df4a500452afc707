// The attachments that wait to be sent: dropped, pasted or picked.

import { readAttachment } from "./attachments.js";
import { byId, element } from "./dom.js";
import { DRAFT, clearErrorOf, showError } from "./errors.js";
import { preview } from "./previews.js";

export class Tray {
  #items = new Map(); // each attachment, in order, with its list item
  #reading = Promise.resolve();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#listenToPicker();
    this.#listenToDrops();
    document.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs put a picture of the copied text beside the text itself.
      if (files.length === 0 || types.includes("text/rtf")) return;
      event.preventDefault();
      this.#add(files);
    });
  }

  get attachments() {
    return [...this.#items.keys()];
  }

  itemOf(attachment) {
    return this.#items.get(attachment);
  }

  finishReading() {
    return this.#reading;
  }

  /** Items that stay are not moved, since that would stop a video and reload a PDF. */
  show(attachments) {
    const list = byId("attachments");
    for (const [one, item] of this.#items) if (!attachments.includes(one)) item.remove();
    this.#items = new Map(attachments.map((one) => [one, this.itemOf(one) ?? this.#newItem(one)]));
    [...this.#items.values()].forEach((item, index) => {
      if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
    });
    this.#onChange();
  }

  #listenToPicker() {
    const picker = byId("picker");
    byId("pick").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add(picker.files);
      picker.value = ""; // or picking the same file again fires no event
    });
  }

  #listenToDrops() {
    const highlight = (on) => document.body.classList.toggle("dragging", on);
    document.addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      highlight(true);
    });
    document.addEventListener("dragleave", (event) => {
      if (!event.relatedTarget) highlight(false);
    });
    document.addEventListener("drop", (event) => {
      highlight(false);
      if (event.dataTransfer.files.length === 0) return;
      event.preventDefault();
      this.#add(event.dataTransfer.files);
    });
  }

  #add(files) {
    clearErrorOf(DRAFT);
    const refusals = [];
    // One after another, so that a small file does not overtake a large one.
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readAttachment(file))
        .then((attachment) => {
          this.show([...this.attachments, attachment]);
          this.itemOf(attachment).scrollIntoView({ block: "nearest", inline: "nearest" });
        })
        .catch((error) => {
          refusals.push(error.message);
          showError(refusals.join("\n"), DRAFT);
        });
    }
  }

  #newItem(attachment) {
    const ariaLabel = `Remove ${attachment.name}`;
    const remove = element("button", { type: "button", ariaLabel }, "×");
    const item = element("li", {}, preview(attachment), remove);
    if (attachment.kind === "pdf") remove.before(pagesField(attachment));
    const clearItsError = () => [DRAFT, item].forEach(clearErrorOf);
    item.addEventListener("input", clearItsError);
    remove.addEventListener("click", () => {
      clearItsError();
      this.show(this.attachments.filter((other) => other !== attachment));
      byId("message").focus();
    });
    return item;
  }
}

function pagesField(pdf) {
  const field = element("input", {
    value: pdf.pages ?? "",
    placeholder: "All, or 1-3,7",
    ariaLabel: `Pages of ${pdf.name}`,
    spellcheck: false,
  });
  field.addEventListener("input", () => (pdf.pages = field.value));
  return element("label", { className: "pages" }, "Pages", field);
}
