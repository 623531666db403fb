// One question and its reply, with how the reply is going and what it cost.

import { byId, copyOnClick } from "./dom.js";
import { Markdown } from "./markdown.js";

const BUSY = { waiting: "Reading", streaming: "Writing", reconnecting: "Reconnecting" };
const ENDED = { stop: "", length: "Cut off at the token limit", cancelled: "Stopped", failed: "" };

export class Turn {
  node = byId("turn").content.firstElementChild.cloneNode(true);
  reply = "";
  #markdown = new Markdown(this.#part("reply"));
  #numDrawn = 0;
  #numEvents = 0;
  #frame = null;
  #times = { start: performance.now() };

  constructor(question, onRegenerate) {
    this.question = this.#part("question").textContent = question;
    this.#part("regenerate").addEventListener("click", onRegenerate);
    copyOnClick(this.#part("copy"), () => this.reply);
    this.#show("waiting");
  }

  add(text) {
    this.reply += text;
    this.#arrived();
  }

  addReasoning(text) {
    this.#part("reasoning").hidden = false;
    this.#part("reasoning p").append(text);
    this.#arrived();
  }

  #arrived() {
    this.#numEvents++;
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    this.#frame ??= requestAnimationFrame(() => this.#draw());
    this.#show("streaming");
  }

  setConnected(connected) {
    this.#show(!connected ? "reconnecting" : this.#numEvents ? "streaming" : "waiting");
  }

  end(reason, usage) {
    this.#draw(usage);
    this.#markdown.end(reason !== "stop");
    this.#show(reason);
  }

  fail(message) {
    this.end("failed");
    this.#part("problem").textContent = message;
    this.#part("regenerate").textContent = "Try again";
  }

  #draw(usage) {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#markdown.write(this.reply.slice(this.#numDrawn));
    this.#numDrawn = this.reply.length;
    this.#part("measures").textContent = this.#measures(usage).join(" · ");
  }

  /** Only the final event has counts. Until then an event stands for a token, as nearly all do. */
  #measures(usage) {
    if (!this.#numEvents) return [];
    const { start, first, last } = this.#times;
    const numTokens = usage?.completion_tokens ?? this.#numEvents;
    const cameAtOnce = last - first < 50;
    const rate = cameAtOnce ? numTokens / (last - start) : (numTokens - 1) / (last - first);
    const measures = [`${usage ? "" : "about "}${numTokens} token${numTokens === 1 ? "" : "s"}`];
    measures.push(`${(1000 * rate).toFixed(1)} tokens/s`);
    if (usage) {
      measures.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
    }
    return measures;
  }

  #show(state) {
    if (this.node.dataset.state === state) return;
    this.node.dataset.state = state;
    this.node.ariaBusy = state in BUSY;
    this.#part("state").textContent = BUSY[state] ?? ENDED[state];
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }
}
