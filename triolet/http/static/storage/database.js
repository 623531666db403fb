// The browser's IndexedDB, behind a list of the changes that it has not taken yet.
//
// Every read sees those changes. So if storage is full or blocked, the page works as usual for as
// long as the tab is open, and everything is stored as soon as there is room.

import { hearOtherTabs, tellOtherTabs } from "./tabs.js";

// Each store's indexes. docs/reference/browser.md describes the records.
const STORES = {
  chats: [],
  turns: ["chatId", "streamId", "pictureIds"],
  drafts: ["chatId", "pictureIds"],
  pictures: [],
};
const WATCHED = ["chats", "turns"];

const unsaved = new Map(); // For each record, `{store, id, fields}`. Null fields remove the record.
const changeListeners = [];
let reportTrouble = () => {};
let connection = null;
let flushing = null;
let hasNewChanges = false;
let isFailing = false;

/** Call `listener` with "full" or "blocked" when a write fails, and with null when one works. */
export const onTrouble = (listener) => (reportTrouble = listener);

/** Call `listener` with the id and the changed fields whenever any tab changes a record of `store`. */
export const onChange = (store, listener) => changeListeners.push({ store, listener });

export const isAtRisk = () => isFailing && [...unsaved.values()].some(({ fields }) => fields);

/** Set these fields of a record, and leave its others. Calls in a row are stored all or not at all. */
export function save(store, fields) {
  const { id } = fields;
  return record({ store, id, fields: { ...unsaved.get(`${store}/${id}`)?.fields, ...fields } });
}

export const remove = (store, id) => record({ store, id, fields: null });

/** The records of `store`: all, those that have the field `index`, or those where it is `value`. */
export async function read(store, index, value) {
  const query = (records) => (index && index !== "id" ? records.index(index) : records).getAll(value);
  const request = await transact("readonly", (stores) => query(stores[store])).catch(fail);
  const byId = new Map(request?.result.map((each) => [each.id, each]));
  for (const change of unsaved.values()) {
    if (change.store === store) byId.set(change.id, applied(change, byId.get(change.id)));
  }
  const matches = (each) => !index || (value === undefined ? each[index] : each[index] === value);
  return [...byId.values()].filter((each) => each && matches(each));
}

/** Remove these chats with all that is in them. That is done first and alone, since it makes room. */
export async function erase(chatIds) {
  const isDoomed = ({ store, id, fields }) => chatIds.includes(store === "chats" ? id : fields?.chatId);
  await flushing;
  for (const [key, change] of unsaved) if (isDoomed(change)) unsaved.delete(key);
  await transact("readwrite", ({ chats, turns, drafts }) => {
    for (const id of chatIds) {
      chats.delete(id);
      for (const records of [turns, drafts]) {
        then(records.index("chatId").getAllKeys(id), (keys) => keys.forEach((key) => records.delete(key)));
      }
    }
  }).catch(fail);
  await dropUnusedPictures();
  await Promise.all(chatIds.map((id) => remove("chats", id))); // This tells everyone, and stores what waited.
}

/** A picture is stored once, however many versions of a question show it, and goes with the last. */
export async function dropUnusedPictures() {
  const wanted = picturesOfUnsaved();
  await transact("readwrite", ({ pictures, turns, drafts }) => {
    const ifUnusedBy = (records, id, action) => then(records.index("pictureIds").count(id), (uses) => uses || action());
    const drop = (id) => wanted.has(id) || ifUnusedBy(turns, id, () => ifUnusedBy(drafts, id, () => pictures.delete(id)));
    then(pictures.getAllKeys(), (ids) => ids.forEach(drop));
  }).catch(fail);
}

const picturesOfUnsaved = () => new Set([...unsaved.values()].flatMap(({ fields }) => fields?.pictureIds ?? []));

/** A reply only grows, so no tab can undo what another has received. Only a longer one replaces one that has ended. */
export function isOutdated(turn, known) {
  if (!known) return false;
  return known.ending ? !turn.ending || turn.numEvents <= known.numEvents : turn.numEvents < known.numEvents;
}

function applied({ store, fields }, stored) {
  if (store === "turns" && fields && isOutdated(fields, stored)) return stored;
  if (store === "chats" && !stored && !fields?.updatedAt) return null; // An undo may come after the erasing.
  return fields && { ...stored, ...fields };
}

function record(change) {
  unsaved.set(`${change.store}/${change.id}`, change);
  hasNewChanges = true;
  flushing ??= Promise.resolve().then(flush);
  notify(change);
  return flushing;
}

function notify({ store, id, fields }) {
  for (const each of changeListeners) if (each.store === store) each.listener(id, fields);
}

hearOtherTabs("change", notify);

/** Try to store all that waits, and again if more has changed meanwhile. */
async function flush() {
  while (hasNewChanges) {
    hasNewChanges = false;
    // A picture that didn't fit, and has been removed since, must not hold up all the rest.
    const wanted = picturesOfUnsaved();
    for (const [key, { store, id }] of unsaved) if (store === "pictures" && !wanted.has(id)) unsaved.delete(key);
    await write([...unsaved]).then(recover, fail);
  }
  flushing = null;
}

async function write(batch) {
  await transact("readwrite", (stores) => {
    for (const [, change] of batch) {
      const records = stores[change.store];
      then(records.get(change.id), (stored) => {
        const changed = applied(change, stored);
        if (changed) records.put(changed);
        else records.delete(change.id);
      });
    }
  });
  for (const [key, change] of batch) {
    if (unsaved.get(key) === change) unsaved.delete(key);
    if (WATCHED.includes(change.store)) tellOtherTabs("change", change);
  }
}

function recover() {
  isFailing = false;
  reportTrouble(null);
}

function fail(error) {
  isFailing = true;
  reportTrouble(error?.name === "QuotaExceededError" ? "full" : "blocked");
}

/** Call `action` with the stores by name, and return its result once the transaction is complete. */
async function transact(mode, action) {
  connection ??= connect();
  const database = await connection.catch((error) => {
    connection = null;
    throw error;
  });
  return new Promise((resolve, reject) => {
    const names = Object.keys(STORES);
    const transaction = database.transaction(names, mode);
    const result = action(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("triolet", 1);
    request.onupgradeneeded = () => {
      for (const [name, indexes] of Object.entries(STORES)) {
        const records = request.result.createObjectStore(name, { keyPath: "id" });
        for (const index of indexes) records.createIndex(index, index, { multiEntry: true });
      }
    };
    request.onerror = () => reject(request.error);
    then(request, (database) => {
      database.onclose = database.onversionchange = () => {
        database.close();
        connection = null;
      };
      resolve(database);
    });
  });
}

function then(request, action) {
  request.onsuccess = () => action(request.result);
}
