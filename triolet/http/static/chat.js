// The conversation: its turns, and the one reply that may be under way.

import { streamReply } from "./api.js";
import { byId } from "./dom.js";
import { askForKey, sampling, systemPrompt } from "./settings.js";
import { Turn } from "./turn.js";

export class Chat {
  #turns = [];
  #controller = null;
  #onBusy;

  constructor(onBusy) {
    this.#onBusy = onBusy;
  }

  get busy() {
    return this.#controller !== null;
  }

  async send(question) {
    const body = { messages: this.#messages(question), ...sampling() };
    const turn = new Turn(question, () => this.#regenerate());
    this.#turns.push(turn);
    byId("turns").append(turn.node);
    const { signal } = (this.#controller = new AbortController());
    announce("");
    this.#onBusy(true);
    try {
      const { finish_reason, usage } = await streamReply(body, {
        signal,
        onText: (text) => turn.add(text),
        onReasoning: (text) => turn.addReasoning(text),
        onConnection: (connected) => turn.setConnected(connected),
      });
      turn.end(finish_reason, usage);
      announce(turn.reply);
    } catch (error) {
      if (signal.aborted) {
        turn.end("cancelled");
        announce("Stopped");
      } else {
        turn.fail(explain(error));
        if (error.needsKey) askForKey();
      }
    } finally {
      this.#controller = null;
      this.#onBusy(false);
    }
  }

  stop() {
    this.#controller?.abort();
  }

  clear() {
    this.stop();
    this.#turns = [];
    byId("turns").replaceChildren();
  }

  #regenerate() {
    const turn = this.#turns.pop();
    turn.node.remove();
    this.send(turn.question);
  }

  /** The model sees what the person sees, a stopped reply too, but no question without a reply. */
  #messages(question) {
    const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
    const history = this.#turns.filter((turn) => turn.reply).flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.reply },
    ]);
    return [...system, ...history, { role: "user", content: question }];
  }
}

/** A screen reader hears the reply once, whole, and not token by token. */
function announce(text) {
  byId("announcer").textContent = text;
}

function explain({ needsKey, code, message }) {
  if (needsKey) return "This server needs its API key. Enter it in Settings, then try again.";
  if (code === "context_length_exceeded") return `This chat is too long, so start a new one: ${message}`;
  return message;
}
