// Keeps the end of the chat in view, unless the reader has scrolled up.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;
let lastHeight = 0;

export function followTheEnd() {
  isFollowing = true;
  adjust();
}

function adjust() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  lastHeight = scroller.clientHeight;
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (clientHeight !== lastHeight) return; // a resize has moved the view, and not the reader
  const below = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop && below > 2) isFollowing = false;
  if (scrollTop > lastTop && below < 40) isFollowing = true;
  lastTop = scrollTop;
});

// The end also leaves the view when the composer grows, a picture loads or the window shrinks.
const observer = new ResizeObserver(adjust);
observer.observe(scroller);
observer.observe(byId("turns"));
