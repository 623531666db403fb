// The replies that are under way. One tab reads each from the server, and stores it as it grows.
//
// A turn has a `streamId` until its reply ends. If its tab reloads or closes, the server stops the
// model but keeps the text for a minute, and in that time any tab can pick the reply up.

import { deleteStream, readStream } from "../server/api.js";
import { explain } from "../server/problems.js";
import { onChange, read, save } from "../storage/database.js";
import { Claim, hearOtherTabs, tellOtherTabs } from "../storage/tabs.js";

const SAVE_MS = 300;

const readers = new Map(); // By the id of the turn.
const pickingUp = new Set();
let reportProgress = () => {};

/** Call `listener` with a turn whenever this tab has more of it, and with whether it is connected. */
export const onProgress = (listener) => (reportProgress = listener);

export function readReply(turn, claim = new Claim(turn.id)) {
  readers.set(turn.id, new Reader(turn, claim));
}

export function stopReply(turn) {
  tellOtherTabs("stop", turn.id);
  if (readers.has(turn.id)) return readers.get(turn.id).stop();
  // Another tab has more of the text, and ends the turn itself, unless that tab has just closed.
  pickUpReply(turn).then(() => readers.get(turn.id)?.stop());
}

/** Go on with a reply that is under way, unless some tab is reading it. */
export async function pickUpReply({ id }) {
  if (readers.has(id) || pickingUp.has(id)) return;
  pickingUp.add(id);
  const claim = await Claim.ifFree(id);
  const [turn] = claim ? await read("turns", "id", id) : [];
  pickingUp.delete(id);
  if (turn?.streamId) readReply(turn, claim);
  else claim?.release();
}

export async function pickUpAllReplies() {
  for (const turn of await read("turns", "streamId")) pickUpReply(turn);
}

/** Disconnect, which stops the model, and leave each reply to be picked up. */
export function leaveAllReplies() {
  for (const reader of readers.values()) {
    reader.leave();
    reader.save();
  }
}

class Reader {
  #claim;
  #disconnect;
  #timer = null;
  #lastEventAt = null;

  constructor(turn, claim) {
    this.turn = turn;
    this.#claim = claim;
    claim.onLost = () => this.leave();
    this.#disconnect = readStream(turn.streamId, {
      onText: (number, part, text) => this.#add(number, part, text),
      onConnection: (isConnected) => reportProgress(this.turn, isConnected),
      onDone: ({ finish_reason, usage }) => this.#end({ ending: finish_reason, usage }),
      onError: (error) => this.#end({ ending: "failed", problem: explain(error) }),
    });
  }

  stop() {
    this.#end({ ending: "cancelled" });
  }

  leave() {
    this.#disconnect();
    this.#claim.release();
    clearTimeout(this.#timer);
    readers.delete(this.turn.id);
  }

  save() {
    this.#timer = null;
    return save("turns", this.turn);
  }

  #add(number, part, text) {
    if (number <= this.turn.numEvents) return; // A reply that is picked up is sent from its start.
    const now = performance.now();
    const milliseconds = this.turn.milliseconds + now - (this.#lastEventAt ?? now);
    this.#lastEventAt = now;
    this.turn = { ...this.turn, [part]: this.turn[part] + text, numEvents: number, milliseconds };
    this.#timer ??= setTimeout(() => this.save(), SAVE_MS);
    reportProgress(this.turn, true);
  }

  /** The server's copy goes only after ours is stored, so that a reload in between loses nothing. */
  async #end(fields) {
    const { streamId } = this.turn;
    this.leave();
    this.turn = { ...this.turn, ...fields, streamId: null };
    await this.save();
    deleteStream(streamId);
  }
}

hearOtherTabs("stop", (id) => readers.get(id)?.stop());
onChange("chats", (id, fields) => {
  for (const reader of readers.values()) {
    if (reader.turn.chatId === id && fields?.deletedAt) reader.stop();
    else if (reader.turn.chatId === id && !fields) reader.leave();
  }
});
