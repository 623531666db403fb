// The chat that is open: its turns, and which of their versions this tab shows.

import { arrange, byId } from "../dom.js";
import { announce } from "../panels/notices.js";
import { rememberShown } from "../storage/chats.js";
import { isOutdated, onChange, read } from "../storage/database.js";
import { onProgress } from "./replies.js";
import { followEnd } from "./scrolling.js";
import { TurnView } from "./turn.js";
import { pathThrough, pathTo, versionsOf } from "./versions.js";

export class Conversation {
  chatId = ""; // A chat gets its id with its first turn.
  opening = null; // Resolves once the chat has been read.
  #turns = new Map();
  #shownId = null; // The last turn in view. What another tab adds beside it doesn't take its place.
  #views = new Map(); // Of the turns in view, in order.
  #actions;
  #onDraw;

  /** `actions` has a function for each button of a turn. `onDraw` is called when the turns change. */
  constructor(actions, onDraw) {
    this.#actions = { ...actions, previous: (turn) => this.#step(turn, -1), next: (turn) => this.#step(turn, 1) };
    this.#onDraw = onDraw;
    onChange("turns", (id, turn) => this.#take(turn));
    onProgress((turn, isConnected) => this.#take(turn, isConnected));
  }

  get shownId() {
    return this.#shownId;
  }

  /** The turn in view whose reply is under way, if there is one. */
  get running() {
    return this.shown.find((turn) => !turn.ending);
  }

  get shown() {
    return [...this.#views.keys()].map((id) => this.#turns.get(id));
  }

  /** The turns that lead to the one with this `id`. */
  before(id) {
    return pathTo([...this.#turns.values()], id).slice(0, -1);
  }

  /** Resolves to whether the chat was drawn, which it isn't if another opening has overtaken this one. */
  open(chatId, shownId) {
    return (this.opening = this.#load(chatId, shownId));
  }

  async #load(chatId, shownId) {
    const turns = (this.#turns = new Map());
    this.chatId = chatId;
    this.#views.clear();
    const [[chat], stored] = chatId ? await Promise.all([read("chats", "id", chatId), read("turns", "chatId", chatId)]) : [[], []];
    if (turns !== this.#turns) return false;
    for (const turn of stored) if (!isOutdated(turn, turns.get(turn.id))) turns.set(turn.id, turn);
    this.#draw(shownId ?? chat?.shownId);
    followEnd(true);
    return true;
  }

  /** Show a turn that this tab has just asked for. */
  add(turn) {
    this.chatId = turn.chatId;
    this.#turns.set(turn.id, turn);
    this.#draw(turn.id);
    followEnd(true);
  }

  #take(turn, isConnected) {
    const known = this.#turns.get(turn.id);
    if (turn.chatId !== this.chatId || isOutdated(turn, known)) return;
    this.#turns.set(turn.id, turn);
    if (known?.ending) this.#views.delete(turn.id); // A view can't go on from its end.
    this.#views.get(turn.id)?.update(turn, isConnected);
    if (!known || turn.ending) this.#draw(this.#shownId);
    // A screen reader hears the reply once, whole, and not token by token.
    if (turn.ending && this.#views.has(turn.id)) announce(turn.ending === "cancelled" ? "Stopped" : turn.reply);
  }

  #step(turn, step) {
    const versions = versionsOf([...this.#turns.values()], turn);
    const index = versions.findIndex(({ id }) => id === turn.id) + step;
    followEnd(false);
    this.#draw(versions[index].id);
    rememberShown(this.chatId, this.#shownId);
    this.#views.get(versions[index].id).button(step < 0 ? "previous" : "next").focus();
    announce(`Version ${index + 1} of ${versions.length}`);
  }

  #draw(throughId) {
    const turns = [...this.#turns.values()];
    const path = pathThrough(turns, throughId);
    const act = (action, turn) => this.#actions[action](turn);
    this.#views = new Map(path.map((turn) => [turn.id, this.#views.get(turn.id) ?? new TurnView(turn, act)]));
    this.#shownId = path.at(-1)?.id ?? null;
    for (const turn of path) {
      const versions = versionsOf(turns, turn);
      this.#views.get(turn.id).showVersion(versions.indexOf(turn), versions.length);
    }
    arrange(byId("turns"), [...this.#views.values()].map((view) => view.node));
    byId("welcome").hidden = path.length > 0;
    this.#onDraw();
  }
}
