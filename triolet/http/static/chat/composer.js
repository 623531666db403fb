// The message box. It shows one draft at a time: the chat's next message, or an edited question.

import { byId, element, isComposing } from "../dom.js";
import { clearProblem, offerUndo, showProblem } from "../panels/notices.js";
import { model } from "../server/model.js";
import { readPictures } from "../storage/chats.js";
import { Draft } from "../storage/drafts.js";
import { chatInAddress } from "./address.js";
import { onFiles, readPicture, thumbnail } from "./pictures.js";

export const CANT_SEE = "This model can’t see pictures.";

const message = byId("message");
const isTouchScreen = matchMedia("(pointer: coarse)").matches;
let draft = new Draft({ chatId: chatInAddress(), text: message.value }); // Typing may precede the scripts.
let attaching = Promise.resolve();
let awaitsStoredDraft = null; // The blank draft that is shown while a stored one is looked for.

export const isEditing = () => draft.editOf !== null;

/** On a phone, the focus would bring up the keyboard over the reply. */
export function focusComposer() {
  if (!isTouchScreen) message.focus();
}

/** What the box holds, once its pictures are ready, or null if it is empty. */
export async function composed() {
  const owner = draft;
  await attaching;
  if (draft !== owner || draft.isEmpty) return null;
  awaitsStoredDraft = null;
  return { owner, editOf: draft.editOf, text: draft.text, pictures: draft.pictures };
}

export function switchDraft(chatId) {
  if (draft.chatId === chatId) return;
  show(new Draft({ chatId }));
  bringBackDraft();
}

/** Show the chat's stored draft, if it has one that `matches`, before whatever is typed meanwhile. */
export async function bringBackDraft(matches = () => true) {
  const blank = (awaitsStoredDraft = draft);
  const found = await Draft.find(blank.chatId, (record) => record.id !== blank.id && matches(record));
  if (!found || draft !== blank || awaitsStoredDraft !== blank) return found?.close();
  found.text += found.text && blank.text ? `\n${blank.text}` : blank.text;
  found.pictures.push(...blank.pictures);
  replace(found);
}

/** Take a message from `composed` out of the box, and keep whatever has been added to it since. */
export function clearSent({ owner, editOf, text, pictures }) {
  if (owner !== draft) return owner.discard();
  const moreText = draft.text.startsWith(text) ? draft.text.slice(text.length) : draft.text;
  const morePictures = draft.pictures.filter((picture) => !pictures.includes(picture));
  replace(new Draft({ chatId: draft.chatId, text: moreText, pictures: morePictures }));
  if (editOf) bringBackDraft(isNextMessage);
}

/** Make what is in the box a message of another chat. */
export function carryDraftTo(chatId) {
  if (draft.isEmpty) return switchDraft(chatId);
  replace(new Draft({ chatId, text: draft.text, pictures: draft.pictures }));
}

export async function startEditing({ id, chatId, question, pictureIds }) {
  const before = draft;
  const stored = draft.editOf === id ? draft : await Draft.find(chatId, ({ editOf }) => editOf === id);
  const pictures = await readPictures(pictureIds);
  if (draft !== before) return stored?.close();
  show(stored ?? new Draft({ chatId, editOf: id, text: question, pictures }));
  clearProblem();
  message.focus();
}

export function cancelEditing() {
  const { chatId, editOf, text, pictures, wasEverSaved } = draft;
  replace(new Draft({ chatId }));
  bringBackDraft(isNextMessage);
  clearProblem();
  focusComposer();
  if (wasEverSaved) offerUndo("The edit was cancelled.", () => putBack(new Draft({ chatId, editOf, text, pictures })));
}

const isNextMessage = ({ editOf }) => !editOf;

/** Store a draft again, and show it unless another chat has been opened since. */
function putBack(restored) {
  restored.save();
  if (restored.chatId === draft.chatId) show(restored);
  else restored.close();
}

function replace(next) {
  draft.discard();
  show(next).save();
}

function show(next) {
  if (next !== draft) draft.close();
  draft = next;
  if (message.value !== draft.text) message.value = draft.text;
  byId("editing").hidden = !isEditing();
  byId("attached").replaceChildren(...draft.pictures.map(attachment));
  return draft;
}

function attachment(picture) {
  const button = element("button", { type: "button", ariaLabel: `Remove ${picture.name}` }, "×");
  button.addEventListener("click", () => {
    const owner = draft;
    setPictures(owner, owner.pictures.filter((each) => each !== picture));
    focusComposer();
    offerUndo(`${picture.name} was removed.`, () => addPicture(owner, picture));
  });
  return element("li", {}, thumbnail(picture), button);
}

/** The draft that it is meant for may have been put away since, or opened anew. */
function addPicture(owner, picture) {
  const target = owner.chatId === draft.chatId ? draft : owner;
  setPictures(target, [...target.pictures, picture]);
}

function setPictures(owner, pictures) {
  owner.pictures = pictures;
  owner.save();
  show(draft);
}

async function attach(owner, files) {
  const failures = [];
  for (const file of files) {
    await readPicture(file).then((picture) => addPicture(owner, picture), (error) => failures.push(error.message));
  }
  if (failures.length) showProblem(failures.join("\n"));
}

onFiles(byId("picture-files"), (files) => {
  if (model.canSee === false) return showProblem(CANT_SEE);
  clearProblem();
  const owner = draft;
  attaching = attaching.then(() => attach(owner, files));
});
byId("attach").addEventListener("click", () => byId("picture-files").click());
byId("cancel-edit").addEventListener("click", cancelEditing);
message.addEventListener("input", () => {
  draft.text = message.value;
  draft.save();
});
message.addEventListener("keydown", (event) => {
  // A phone has no Shift+Enter, so there Enter adds a line, and only the button sends.
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouchScreen) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
});
