// The pictures that wait to be sent: dropped, pasted or picked.

import { byId, element, thumbnail } from "./dom.js";
import { DRAFT, clearErrorOf, showError } from "./errors.js";

export class PictureTray {
  #items = new Map(); // each picture, in order, with its list item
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

  get pictures() {
    return [...this.#items.keys()];
  }

  itemOf(picture) {
    return this.#items.get(picture);
  }

  finishReading() {
    return this.#reading;
  }

  show(pictures) {
    this.#items = new Map(pictures.map((one) => [one, this.itemOf(one) ?? this.#newItem(one)]));
    byId("attachments").replaceChildren(...this.#items.values());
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
    // One after another, so that a small file does not overtake a large one.
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readPicture(file))
        .then((picture) => this.show([...this.pictures, picture]))
        .catch((error) => showError(error.message, DRAFT));
    }
  }

  #newItem(picture) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${picture.name}` }, "×");
    remove.addEventListener("click", () => {
      clearErrorOf(DRAFT);
      clearErrorOf(this.itemOf(picture));
      this.show(this.pictures.filter((other) => other !== picture));
      byId("message").focus();
    });
    return element("li", {}, thumbnail(picture), remove);
  }
}

function readPicture(file) {
  // The server judges a file of unknown type: some systems have no type for HEIC or AVIF.
  if (file.type && !file.type.startsWith("image/")) {
    throw new Error(`${file.name} is not a picture.`);
  }
  // crypto.randomUUID is missing from pages served over plain HTTP.
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ id, name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
