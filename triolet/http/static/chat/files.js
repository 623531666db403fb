// Chats as files: Markdown for people to read, and JSON that has everything and can be read back.

import { element } from "../dom.js";
import { readChats, readPictures, titleOf } from "../storage/chats.js";
import { read, save } from "../storage/database.js";
import { pathThrough } from "./versions.js";

const FORMAT = "triolet-chats-1";
const PICTURE_URL = /^data:image\/(png|jpeg);base64,/;

const areStrings = (...values) => values.every((value) => typeof value === "string");
const isChat = (chat) => areStrings(chat?.id, chat?.title) && /^\w+$/.test(chat.id) && Number.isFinite(chat.updatedAt);
const isPicture = (picture) => areStrings(picture?.id, picture?.name, picture?.url) && PICTURE_URL.test(picture.url);
const isTurn = (turn) =>
  areStrings(turn?.id, turn?.chatId, turn?.parentId, turn?.question, turn?.reply, turn?.thoughts, turn?.ending) &&
  [turn.askedAt, turn.numEvents].every(Number.isFinite) &&
  Array.isArray(turn.pictureIds) &&
  turn.pictureIds.every((id) => areStrings(id));

/** Download the chat as it reads with the turn `shownId` in view, or else with its newest turn. */
export async function exportChat(chat, shownId) {
  const parts = [`# ${titleOf(chat)}`];
  for (const turn of pathThrough(await read("turns", "chatId", chat.id), shownId)) {
    const pictures = (await readPictures(turn.pictureIds)).map(({ url }) => `![Picture](${url})`);
    const thoughts = turn.thoughts.trim().replace(/^(?=.|\n)/gm, "> ");
    parts.push("## You", ...pictures, turn.question, `## ${turn.model || "Model"}`, thoughts, turn.reply);
  }
  const name = titleOf(chat).replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim().slice(0, 50) || "Chat";
  download(`${name}.md`, "text/markdown", `${parts.filter(Boolean).join("\n\n")}\n`);
}

export async function exportAll() {
  const chats = (await readChats()).filter((chat) => !chat.deletedAt).map((chat) => ({ ...chat, title: titleOf(chat) }));
  const turns = (await Promise.all(chats.map(({ id }) => read("turns", "chatId", id)))).flat();
  const pictures = await readPictures([...new Set(turns.flatMap((turn) => turn.pictureIds))]);
  const ended = turns.map((turn) => ({ ...turn, streamId: null, ending: turn.ending ?? "cancelled" }));
  const name = `triolet-chats-${new Date().toISOString().slice(0, 10)}.json`;
  download(name, "application/json", JSON.stringify({ format: FORMAT, chats, turns: ended, pictures }, null, 1));
}

/** Add what `file` has and this browser lacks, and return how many chats gained by it. */
export async function importAll(file) {
  const data = await file.text().then(JSON.parse).catch(() => null);
  const all = (records, isValid) => Array.isArray(records) && records.every(isValid);
  if (data?.format !== FORMAT) throw new Error(`${file.name} is not a whole file from “Export all”.`);
  if (!all(data.chats, isChat) || !all(data.turns, isTurn) || !all(data.pictures, isPicture)) {
    throw new Error(`${file.name} is damaged, so nothing was imported.`);
  }
  const knownChats = new Map((await readChats()).map((chat) => [chat.id, chat]));
  const knownTurns = new Set((await read("turns")).map((turn) => turn.id));
  const newTurns = data.turns.filter((turn) => !knownTurns.has(turn.id));
  const grown = new Set(newTurns.map((turn) => turn.chatId));
  const chats = data.chats.filter(({ id }) => grown.has(id) || knownChats.get(id)?.deletedAt);
  for (const picture of data.pictures) save("pictures", picture);
  for (const { id, title, updatedAt, shownId } of chats) {
    save("chats", { id, title, updatedAt, shownId, ...knownChats.get(id), deletedAt: null });
  }
  for (const turn of newTurns) save("turns", { ...turn, streamId: null });
  return chats.length;
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
