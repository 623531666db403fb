// What the page has to say: an action that can be undone, a refusal, or trouble with storage.

import { byId, setText } from "../dom.js";

const TOAST_MS = 15_000;
const TROUBLES = {
  full:
    "This browser’s storage is full, so your latest work lasts only as long as this tab. " +
    "Export it, or delete some chats and erase them to make room.",
  blocked: "This browser won’t let the page store chats, so they last only as long as this tab. Export what you want to keep.",
};

const toast = byId("toast");
let toastTimer = null;

/** Tell a screen reader. */
export function announce(text) {
  byId("announcer").textContent = text;
}

export const inform = (text) => offerUndo(text, null);

export function offerUndo(text, undo) {
  toast.querySelector("p").textContent = text;
  byId("undo").hidden = !undo;
  byId("undo").onclick = () => {
    hideToast();
    undo();
  };
  toast.hidden = false;
  announce(undo ? `${text} You can undo that.` : text);
  hideToastLater();
}

/** Say what went wrong, above the message box. An `action` is a button's `label` and what to `run`. */
export function showProblem(text, { detail = "", action } = {}) {
  const [summary, small, button] = byId("problem").querySelectorAll("span, small, button");
  byId("problem").hidden = false;
  summary.textContent = text;
  small.textContent = detail && `The server said: ${detail}`;
  Object.assign(button, { hidden: !action, textContent: action?.label ?? "", onclick: action?.run ?? null });
}

export function clearProblem() {
  byId("problem").hidden = true;
}

export function showStorageTrouble(trouble) {
  byId("storage-trouble").hidden = !trouble;
  setText(byId("storage-trouble").querySelector("p"), TROUBLES[trouble] ?? "");
}

function hideToastLater() {
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.matches(":hover, :focus-within") ? hideToastLater() : hideToast()), TOAST_MS);
}

function hideToast() {
  if (toast.matches(":focus-within")) byId("scroller").focus();
  toast.hidden = true;
}

byId("dismiss").addEventListener("click", hideToast);
