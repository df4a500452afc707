// Shows an attachment. A video or a PDF gets a card, with a view of it if the browser has one.

import { asBlob, pageRange, sizeText } from "./attachments.js";
import { element } from "./dom.js";

const blobs = new Map(); // {url, size} for each video or PDF on show
let lastFocused = document.activeElement;

// Chromium's viewer takes the focus, even when inert, to report damage or ask for a password.
document.addEventListener("focusin", ({ target }) => (lastFocused = target));
addEventListener("blur", () => {
  setTimeout(() => document.activeElement.matches("iframe") && lastFocused.focus());
});

export function preview(attachment) {
  const { kind, name, url } = attachment;
  if (kind === "picture") return element("img", { src: url, alt: name, title: name });
  return kind === "video" ? videoCard(attachment) : pdfCard(attachment);
}

/** The browser holds a blob in memory until its URL is revoked. */
export function releasePreviewsExcept(attachments) {
  for (const [attachment, { url }] of blobs) {
    if (attachments.includes(attachment)) continue;
    URL.revokeObjectURL(url);
    blobs.delete(attachment);
  }
}

function videoCard(attachment) {
  const { url, size } = blobOf(attachment);
  const video = element("video", {
    className: "view",
    src: url,
    ariaLabel: attachment.name,
    controls: true,
    playsInline: true,
    preload: "metadata",
  });
  const giveUp = () => video.replaceWith(noView());
  video.addEventListener("error", giveUp);
  // A browser that lacks only the video codec reports no error, and would play just the sound.
  video.addEventListener("loadedmetadata", () => video.videoWidth || giveUp());
  return card(video, element("span", {}, attachment.name), `Video, ${sizeText(size)}`);
}

function pdfCard(pdf) {
  const { url, size } = blobOf(pdf);
  const details = `PDF, ${sizeText(size)}`;
  // Without a viewer, a frame would download the file.
  if (!navigator.pdfViewerEnabled) return card(noView(), element("span", {}, pdf.name), details);
  const page = parseInt(pageRange(pdf)) || 1;
  // It is inert, or the viewer would take the keyboard, the scroll wheel and dropped files.
  const frame = element("iframe", {
    src: `${url}#page=${page}&toolbar=0&navpanes=0&view=FitH`,
    title: pdf.name,
    inert: true,
  });
  const ariaLabel = `Open ${pdf.name} in a new tab`;
  const link = element("a", { href: url, target: "_blank", ariaLabel }, pdf.name);
  return card(element("div", { className: "view" }, frame), link, details);
}

function card(view, name, details) {
  Object.assign(name, { className: "name", title: name.textContent });
  const caption = element("figcaption", {}, name, element("small", {}, details));
  return element("figure", { className: "card" }, view, caption);
}

const noView = () => element("div", { className: "view none" }, "No preview in this browser");

function blobOf(attachment) {
  if (!blobs.has(attachment)) {
    const blob = asBlob(attachment);
    blobs.set(attachment, { url: URL.createObjectURL(blob), size: blob.size });
  }
  return blobs.get(attachment);
}
