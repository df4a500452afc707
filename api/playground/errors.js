// The one error on show, and the mark on what it blames.

import { byId } from "./dom.js";

/** Stands for the message and its attachments together. Any change to them may mend the error. */
export const DRAFT = Symbol("draft");

let culprit = null; // DRAFT, a settings field or an attachment's item

export function showError(text, blamed = null) {
  mark(false);
  culprit = blamed;
  byId("error").textContent = text;
  mark(true);
}

export const clearError = () => showError("");

export function clearErrorOf(changed) {
  if (changed === culprit) clearError();
}

/** It never takes the focus: an error can arrive while the user types. */
function mark(isOn) {
  if (!(culprit instanceof Element)) return;
  culprit.ariaInvalid = isOn ? "true" : null;
  if (!isOn) return culprit.removeAttribute("aria-describedby");
  culprit.setAttribute("aria-describedby", "error");
  culprit.closest("details")?.setAttribute("open", "");
  culprit.scrollIntoView({ block: "nearest", inline: "nearest" });
}
