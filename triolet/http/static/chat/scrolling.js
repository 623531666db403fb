// Keeps the end of a growing reply in view, until the person scrolls up to read.

import { byId } from "../dom.js";

const scroller = byId("scroller");
let following = true;
let lastScrollTop = 0;

export function followEnd(shouldFollow) {
  following = shouldFollow;
  scrollIfFollowing();
}

function scrollIfFollowing() {
  if (following && byId("turns").firstChild) scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = scroller;
  const atEnd = scrollHeight - scrollTop - clientHeight < 8;
  following = atEnd || (following && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
});
const observer = new ResizeObserver(() => following && scrollIfFollowing());
observer.observe(byId("turns"));
observer.observe(scroller);
