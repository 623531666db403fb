// The list of chats, and its bin of deleted ones.

import { addressOf, chatInAddress, goToChat, turnInAddress } from "../chat/address.js";
import { focusComposer } from "../chat/composer.js";
import { exportAll, exportChat, importAll } from "../chat/files.js";
import { arrange, byId, fromTemplate, setText } from "../dom.js";
import { DAYS_IN_BIN, deleteChat, readChats, renameChat, restoreChat, titleOf } from "../storage/chats.js";
import { erase, onChange } from "../storage/database.js";
import { openDialog } from "./dialogs.js";
import { inform, offerUndo } from "./notices.js";

let chats = [];
let rows = new Map(); // They are kept between drawings, and with them the focus.
const writing = new Map(); // The chat of each turn whose reply is under way.

const count = (number) => `${number} chat${number === 1 ? "" : "s"}`;

const ACTIONS = {
  rename(chat) {
    const field = byId("rename").querySelector("input");
    field.value = titleOf(chat);
    openDialog(byId("rename"), () => {
      renameChat(chat.id, field.value.trim());
      offerUndo("The chat was renamed.", () => renameChat(chat.id, chat.title));
    });
    field.select();
  },
  export: (chat) => exportChat(chat, chat.id === chatInAddress() ? turnInAddress() : chat.shownId),
  delete(chat) {
    const wasOpen = chat.id === chatInAddress();
    deleteChat(chat.id);
    if (wasOpen) goToChat("");
    offerUndo(`“${titleOf(chat)}” was deleted.`, () => {
      restoreChat(chat.id);
      if (wasOpen) goToChat(chat.id);
    });
    byId("undo").focus();
  },
  restore(chat) {
    restoreChat(chat.id);
    byId("chats-title").focus();
  },
};

export const isListOpen = () => byId("toggle-chats").ariaExpanded === "true" && byId("toggle-chats").checkVisibility();

export function setListOpen(isOpen) {
  byId("toggle-chats").ariaExpanded = isOpen;
}

export async function drawList() {
  chats = await readChats();
  const query = byId("find-chat").value.trim().toLowerCase();
  const found = chats.filter((chat) => titleOf(chat).toLowerCase().includes(query));
  const [before, kept] = [rows, found.filter((chat) => !chat.deletedAt)];
  rows = new Map();
  arrange(byId("chat-list"), kept.map((chat) => drawRow(chat, "chat-row", before)));
  arrange(byId("bin-list"), chats.filter((chat) => chat.deletedAt).map((chat) => drawRow(chat, "bin-row", before)));
  byId("bin").hidden = !byId("bin-list").firstChild;
  setText(byId("no-chats"), kept.length ? "" : query ? "No chat has such a name." : "Your chats will be kept here, in this browser.");

  const open = chats.find(({ id }) => id === chatInAddress());
  byId("deleted").hidden = !open?.deletedAt;
  document.title = open ? `${titleOf(open)} · Triolet` : "Triolet";
}

function drawRow(chat, template, before) {
  const key = `${template} ${chat.id}`;
  const row = before.get(key) ?? newRow(chat.id, template);
  rows.set(key, row);
  const link = row.querySelector("a");
  setText(link, titleOf(chat));
  link.title = `${titleOf(chat)}\n${new Date(chat.updatedAt).toLocaleString()}`;
  link.ariaCurrent = chat.id === chatInAddress() ? "page" : null;
  link.classList.toggle("writing", [...writing.values()].includes(chat.id));
  const button = row.querySelector("button");
  button.ariaLabel = `${chat.deletedAt ? "Restore" : "Actions for"} ${titleOf(chat)}`;
  return row;
}

function newRow(id, template) {
  const row = fromTemplate(template);
  row.querySelector("a").href = addressOf(id);
  row.querySelector("a").addEventListener("click", () => {
    setListOpen(false);
    focusComposer();
  });
  row.querySelector(".more")?.addEventListener("click", () => showActions(row.querySelector(".actions").hidden && row));
  for (const button of row.querySelectorAll("[data-action]")) {
    button.addEventListener("click", () => {
      showActions(null);
      row.querySelector("button").focus();
      ACTIONS[button.dataset.action](chats.find((chat) => chat.id === id));
    });
  }
  return row;
}

function showActions(chosenRow) {
  for (const row of byId("chat-list").children) {
    row.querySelector(".actions").hidden = row !== chosenRow;
    row.querySelector(".more").ariaExpanded = row === chosenRow;
  }
}

function emptyBin() {
  const binned = () => chats.filter((chat) => chat.deletedAt).map(({ id }) => id);
  const asked = binned();
  byId("erase-title").textContent = `Erase ${count(asked.length)} for good?`;
  openDialog(byId("confirm-erase"), () => {
    erase(binned().filter((id) => asked.includes(id))); // Another tab may have changed the bin meanwhile.
    inform("The deleted chats were erased.");
    byId("chats-title").focus();
  });
}

async function importChosenFile({ target }) {
  const [file] = target.files;
  const report = (number) => (number ? `Imported ${count(number)}.` : "All that is in this file is here already.");
  if (file) inform(await importAll(file).then(report, (error) => error.message));
  target.value = "";
}

let isDrawDue = false;

/** An import changes many chats at once, and one drawing does for them all. */
function drawSoon() {
  if (isDrawDue) return;
  isDrawDue = true;
  queueMicrotask(() => {
    isDrawDue = false;
    drawList();
  });
}

onChange("chats", drawSoon);
onChange("turns", (id, { chatId, ending }) => {
  if (writing.has(id) === !ending) return;
  if (ending) writing.delete(id);
  else writing.set(id, chatId);
  drawSoon();
});
byId("bin-help").textContent = `These are erased ${DAYS_IN_BIN} days after they were deleted.`;
byId("toggle-chats").addEventListener("click", () => setListOpen(!isListOpen()));
byId("find-chat").addEventListener("input", drawSoon);
byId("empty-bin").addEventListener("click", emptyBin);
byId("deleted").querySelector("button").addEventListener("click", () => restoreChat(chatInAddress()));
for (const id of ["export-all", "export-now"]) byId(id).addEventListener("click", exportAll);
byId("import").addEventListener("click", () => byId("import-file").click());
byId("import-file").addEventListener("change", importChosenFile);
