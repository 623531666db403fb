// What can be done to a stored chat. Each action sets only its own fields, so tabs can't undo one another.

import { dropUnusedPictures, erase, read, save } from "./database.js";

export const DAYS_IN_BIN = 30;
const MAX_TITLE = 80;

export const titleOf = (chat) => chat.title || "Untitled";
export const renameChat = (id, title) => save("chats", { id, title });
export const deleteChat = (id) => save("chats", { id, deletedAt: Date.now() });
export const restoreChat = (id) => save("chats", { id, deletedAt: null });
/** The chat will open with the versions that lead to the turn `shownId`. */
export const rememberShown = (id, shownId) => save("chats", { id, shownId });

/** All chats, those in the bin too, with the most recent first. */
export async function readChats() {
  return (await read("chats")).sort((a, b) => b.updatedAt - a.updatedAt);
}

export async function readPictures(ids) {
  return (await Promise.all(ids.map((id) => read("pictures", "id", id)))).flat();
}

/** Store a new turn. The first names its chat, and any brings its chat back from the bin. */
export function addTurn(turn, isFirst) {
  const title = [...turn.question.slice(0, 1000).trim().replace(/\s+/g, " ")].slice(0, MAX_TITLE).join("");
  save("chats", { id: turn.chatId, updatedAt: turn.askedAt, deletedAt: null, ...(isFirst && { title }) });
  rememberShown(turn.chatId, turn.id);
  save("turns", turn);
}

export async function tidyUp() {
  const limit = Date.now() - DAYS_IN_BIN * 24 * 3600 * 1000;
  const expired = (await readChats()).filter(({ deletedAt }) => deletedAt && deletedAt < limit);
  await (expired.length ? erase(expired.map(({ id }) => id)) : dropUnusedPictures());
}
