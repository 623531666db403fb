// Wires the controls, the keyboard and the page's life cycle to the parts that do the work.

import { chatInAddress, goToChat, keepInAddress, onAddressChange, turnInAddress } from "./chat/address.js";
import { abortSending, askSuggestion, conversation, isBusy, moveToNewChat, sendDraft, stop } from "./chat/asking.js";
import { bringBackDraft, cancelEditing, focusComposer, isEditing, switchDraft } from "./chat/composer.js";
import { leaveAllReplies, pickUpAllReplies, pickUpReply } from "./chat/replies.js";
import { byId, isComposing } from "./dom.js";
import { drawList, isListOpen, setListOpen } from "./panels/list.js";
import { watch } from "./panels/monitor.js";
import { clearProblem, showStorageTrouble } from "./panels/notices.js";
import { hasUnsavedSettings } from "./panels/settings.js";
import { tidyUp } from "./storage/chats.js";
import { isAtRisk, onChange, onTrouble } from "./storage/database.js";

const PICK_UP_MS = 1000;

async function openChatInAddress() {
  const chatId = chatInAddress();
  abortSending();
  clearProblem();
  switchDraft(chatId);
  drawList();
  const isDrawn = await conversation.open(chatId, turnInAddress());
  if (chatId && isDrawn && !conversation.shown.length) leaveMissingChat();
}

/** The open chat has been erased, or its address came from another browser. */
function leaveMissingChat() {
  keepInAddress("", null);
  moveToNewChat();
}

function onEscape() {
  if (isListOpen()) {
    setListOpen(false);
    byId("toggle-chats").focus();
  } else if (isBusy()) stop();
  else if (isEditing()) cancelEditing();
}

/** A button often gives way to another control, which the second click of a double click would press. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button, #chats a") || event.target.closest(".versions")) return;
  event.preventDefault();
  event.stopPropagation();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  sendDraft();
});
for (const button of byId("suggestions").children) {
  button.addEventListener("click", () => askSuggestion(button.textContent));
}
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", () => {
  setListOpen(false);
  goToChat("");
  focusComposer();
});
addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event) || event.repeat) return;
  if (!document.querySelector("dialog[open]") && !byId("find-chat").matches(":focus:not(:placeholder-shown)")) onEscape();
});

onAddressChange(openChatInAddress);
onTrouble(showStorageTrouble);
onChange("chats", (id, fields) => !fields && id === conversation.chatId && leaveMissingChat());
// The tab that was reading the reply in view may have closed.
setInterval(() => conversation.running && !document.hidden && pickUpReply(conversation.running), PICK_UP_MS);
document.addEventListener("visibilitychange", watch);
addEventListener("beforeunload", (event) => (isAtRisk() || hasUnsavedSettings()) && event.preventDefault());
// A page kept for the Back button may keep its connections, and with them its blocks.
addEventListener("pagehide", leaveAllReplies);
addEventListener("pageshow", (event) => event.persisted && openChatInAddress().then(pickUpAllReplies));

bringBackDraft();
openChatInAddress().then(pickUpAllReplies).then(tidyUp);
watch();
