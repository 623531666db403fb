// Asks the questions of the open chat. Nothing on the page changes until the server has accepted one,
// so a refusal leaves the message in its box and every reply where it was.

import { byId } from "../dom.js";
import { watch } from "../panels/monitor.js";
import { announce, clearProblem, showProblem } from "../panels/notices.js";
import { askForKey, openSettings } from "../panels/settings.js";
import { createStream } from "../server/api.js";
import { model } from "../server/model.js";
import { explain } from "../server/problems.js";
import { addTurn } from "../storage/chats.js";
import { newId } from "../storage/ids.js";
import { NUMBERS, setting } from "../storage/settings.js";
import { goToChat, keepInAddress } from "./address.js";
import { CANT_SEE, carryDraftTo, clearSent, composed, focusComposer, startEditing } from "./composer.js";
import { Conversation } from "./conversation.js";
import { readReply, stopReply } from "./replies.js";
import { answered, requestBody } from "./request.js";

let sending = null; // Aborts the question that the server has not accepted yet.

export const conversation = new Conversation(
  {
    edit: startEditing,
    regenerate: ({ id, question, pictureIds }) => ask(conversation.before(id), { question, pictureIds }),
    continue: ({ id, question, pictureIds, reply, thoughts }) =>
      ask(conversation.before(id), { question, pictureIds, reply, thoughts }),
  },
  () => {
    keepInAddress(conversation.chatId, conversation.shownId);
    showControls();
  },
);

export const isBusy = () => Boolean(sending || conversation.running);
export const abortSending = () => sending?.abort();

export function stop() {
  abortSending();
  if (conversation.running) stopReply(conversation.running);
}

export function moveToNewChat() {
  carryDraftTo("");
  goToChat("");
}

export const askSuggestion = (question) => ask([], { question });

export async function sendDraft() {
  await conversation.opening;
  const draft = await composed();
  if (!draft || sending) return;
  if (conversation.running) return announce("A reply is under way. Wait for its end, or stop it.");
  if (draft.pictures.length && model.canSee === false) return showProblem(`${CANT_SEE} Remove them to send this.`);
  const earlier = draft.editOf ? conversation.before(draft.editOf) : conversation.shown;
  // Spaces at the start of the first line may be the indentation of code.
  const question = draft.text.replace(/^\s*\n/, "").trimEnd();
  await ask(earlier, { question, pictureIds: draft.pictures.map(({ id }) => id) }, draft);
}

/** Add a turn with these `fields` after the turns `earlier`. If it came from a `draft`, clear that. */
async function ask(earlier, fields, draft = null) {
  if (isBusy()) return;
  const { signal } = (sending = new AbortController());
  clearProblem();
  showControls();
  try {
    const turn = newTurn(earlier, fields);
    turn.streamId = await createStream(await requestBody(earlier, turn), signal);
    signal.throwIfAborted();
    begin(turn, draft);
  } catch (error) {
    if (!signal.aborted) showRefusal(error, answered(earlier).length > 0, draft);
  } finally {
    sending = null;
    showControls();
  }
}

function newTurn(earlier, fields) {
  const place = { id: newId(), chatId: conversation.chatId || newId(), parentId: earlier.at(-1)?.id ?? "" };
  const blank = { pictureIds: [], reply: "", thoughts: "", numEvents: 0, milliseconds: 0 };
  return { ...place, askedAt: Date.now(), model: model.name, ...blank, ...fields };
}

function begin(turn, draft) {
  const isFirst = !conversation.chatId;
  conversation.add(turn);
  addTurn(turn, isFirst);
  if (draft) clearSent(draft);
  if (isFirst) carryDraftTo(turn.chatId);
  readReply(turn);
}

function showRefusal(error, hasHistory, draft) {
  if (["context_length_exceeded", "body_too_large"].includes(error.code)) {
    const move = hasHistory && draft && { label: "Move it to a new chat", run: moveToNewChat };
    showProblem(tooLong(hasHistory, draft), { detail: error.message, action: move });
  } else if (NUMBERS.includes(error.param)) {
    const action = { label: "Open Settings", run: () => openSettings(error.param) };
    showProblem("The server refused one of the settings.", { detail: error.message, action });
  } else {
    showProblem(explain(error));
    if (error.needsKey) askForKey(explain(error));
  }
}

function tooLong(hasHistory, draft) {
  if (!draft) return "This chat is too long for the model to go on. Start a new chat, or edit an earlier question.";
  if (hasHistory) return "This message is too long for the room that is left in this chat.";
  const subject = setting("system").trim() ? "This message, with the system prompt," : "This message";
  const remedy = draft.pictures.length ? "Shorten it or remove a picture" : "Shorten it";
  return `${subject} is too long for the model. ${remedy}, and send it again.`;
}

/** Stop has a place of its own, so a click that was meant for it can never land on Send. */
function showControls() {
  byId("stop").hidden = !isBusy();
  byId("send").ariaDisabled = isBusy();
  byId("turns").classList.toggle("busy", isBusy());
  const focused = document.activeElement;
  if (focused === document.body || focused === byId("send") || !focused.checkVisibility()) focusComposer();
  watch();
}
