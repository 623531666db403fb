// Messages that have not been sent. Each belongs to the one tab that shows it.
//
// A draft is in the database, where a later tab finds it once its own has closed. Its tab also keeps
// a copy in `sessionStorage`, which is written at once and so has the last key before a reload.

import { readPictures } from "./chats.js";
import { onChange, read, remove, save } from "./database.js";
import { newId } from "./ids.js";
import { Claim } from "./tabs.js";

export class Draft {
  wasEverSaved = false;
  #claim;
  #savedPictureIds = [];

  /** `chatId` is "" before a chat's first message. `editOf` is the turn whose question this rewrites. */
  constructor({ id = newId(), chatId, editOf = null, text = "", pictures = [] }, claim = new Claim(id)) {
    Object.assign(this, { id, chatId, editOf, text, pictures });
    this.#hold(claim);
  }

  /** The chat's draft that this tab had last, or else the newest that no other tab has, or null. */
  static async find(chatId, matches) {
    const stored = (await read("drafts", "chatId", chatId)).filter(matches).sort((a, b) => b.savedAt - a.savedAt);
    const own = withCopy(chatId, (key) => JSON.parse(sessionStorage.getItem(key)));
    if (own && matches(own)) {
      return Draft.#from(stored.find(({ id, savedAt }) => id === own.id && savedAt > own.savedAt) ?? own);
    }
    for (const record of stored) {
      const claim = await Claim.ifFree(record.id);
      if (claim) return Draft.#from(record, claim);
    }
    return null;
  }

  static async #from(record, claim) {
    const draft = new Draft({ ...record, pictures: await readPictures(record.pictureIds) }, claim);
    return Object.assign(draft, { wasEverSaved: true });
  }

  get isEmpty() {
    return !this.text.trim() && !this.pictures.length;
  }

  save() {
    if (this.isEmpty) return this.#forget();
    const { id, chatId, editOf, text, pictures } = this;
    const record = { id, chatId, editOf, text, pictureIds: pictures.map((each) => each.id), savedAt: Date.now() };
    for (const picture of pictures) if (!this.#savedPictureIds.includes(picture.id)) save("pictures", picture);
    this.#savedPictureIds = record.pictureIds;
    this.wasEverSaved = true;
    save("drafts", record);
    withCopy(chatId, (key) => sessionStorage.setItem(key, JSON.stringify(record)));
  }

  /** Leave it stored, for any tab to take. */
  close() {
    this.#claim.release();
  }

  discard() {
    this.#forget();
    this.close();
  }

  #forget() {
    this.#savedPictureIds = [];
    remove("drafts", this.id);
    withCopy(this.chatId, (key) => JSON.parse(sessionStorage.getItem(key))?.id === this.id && sessionStorage.removeItem(key));
  }

  /** If another tab turns out to have this draft, as after "Duplicate tab", this one goes on with a copy. */
  #hold(claim) {
    this.#claim = claim;
    claim.onLost = () => {
      this.id = newId();
      this.#hold(new Claim(this.id));
      this.save();
    };
  }
}

onChange("chats", (id, fields) => fields || withCopy(id, (key) => sessionStorage.removeItem(key)));

function withCopy(chatId, action) {
  try {
    return action(`triolet.draft.${chatId}`);
  } catch {
    return null; // The database has the draft too, and says so itself if it can't keep it.
  }
}
