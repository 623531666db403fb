// Wires the controls, the keyboard and the page's life cycle to the chat and the monitor.

import { Chat } from "./chat.js";
import { byId } from "./dom.js";
import { watch } from "./monitor.js";
import { onSettingsClosed } from "./settings.js";

const message = byId("message");
const scroller = byId("scroller");
const hasKeyboard = matchMedia("(hover: hover)").matches;
let following = true; // Whether the view keeps to the end of the reply.
let lastScrollTop = 0;

const chat = new Chat((busy) => {
  // A button that goes away would take the focus with it.
  const losesFocus = document.activeElement.matches("body, #composer button, #suggestions button");
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  if (losesFocus && hasKeyboard) message.focus();
  following ||= busy;
  watch();
});

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (chat.busy || !message.value.trim()) return;
  chat.send(message.value.trim());
  message.value = "";
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
for (const button of byId("suggestions").children) {
  button.addEventListener("click", () => chat.send(button.textContent));
}
byId("stop").addEventListener("click", () => chat.stop());
byId("new-chat").addEventListener("click", () => {
  chat.clear();
  message.focus();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !byId("settings").open) chat.stop();
});

scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = scroller;
  const atEnd = scrollHeight - scrollTop - clientHeight < 8;
  following = atEnd || (following && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
});
new ResizeObserver(() => {
  if (following && byId("turns").firstChild) scroller.scrollTop = scroller.scrollHeight;
}).observe(byId("turns"));

// A page kept for the Back button may keep its connections, and with them its blocks.
addEventListener("pagehide", () => chat.stop());
document.addEventListener("visibilitychange", watch);
onSettingsClosed(watch);
watch();
