// Draws one question and its reply, with how the reply is going and what it cost.

import { copyOnClick, fromTemplate, setText } from "../dom.js";
import { Markdown } from "../markdown/blocks.js";
import { readPictures } from "../storage/chats.js";
import { thumbnail } from "./pictures.js";

const LONG_QUESTION = 300; // Beyond this many characters, large italics are hard to read.
const STATES = {
  waiting: "Reading",
  thinking: "Thinking",
  streaming: "Writing",
  reconnecting: "Reconnecting",
  length: "Cut off at the token limit",
  cancelled: "Stopped",
};

export class TurnView {
  node = fromTemplate("turn");
  #turn;
  #markdown = new Markdown(this.#part("reply"));
  #numDrawn = { reply: 0, thoughts: 0 };
  #frame = null;
  #foldsByItself = true;

  /** `onAction` is called with the `data-action` of a button that is pressed, and the turn. */
  constructor(turn, onAction) {
    this.#part("question").textContent = turn.question;
    this.#part("question").classList.toggle("long", turn.question.length > LONG_QUESTION);
    readPictures(turn.pictureIds).then((pictures) => this.#part("pictures").append(...pictures.map(thumbnail)));
    for (const button of this.node.querySelectorAll("[data-action]")) {
      button.addEventListener("click", () => button.ariaDisabled === "true" || onAction(button.dataset.action, this.#turn));
    }
    copyOnClick(this.#part("copy"), () => this.#turn.reply);
    this.#part("thoughts summary").addEventListener("click", () => (this.#foldsByItself = false));
    this.#turn = turn;
    this.#draw(true);
  }

  update(turn, isConnected = true) {
    this.#turn = turn;
    cancelAnimationFrame(this.#frame);
    if (turn.ending) this.#draw(isConnected);
    else this.#frame = requestAnimationFrame(() => this.#draw(isConnected));
  }

  showVersion(index, numVersions) {
    this.#part("versions").hidden = numVersions === 1;
    setText(this.#part("versions span"), `${index + 1} of ${numVersions}`);
    this.button("previous").ariaDisabled = index === 0;
    this.button("next").ariaDisabled = index === numVersions - 1;
  }

  button(action) {
    return this.node.querySelector(`[data-action="${action}"]`);
  }

  #draw(isConnected) {
    const { reply, thoughts, ending, problem = "" } = this.#turn;
    this.#drawThoughts();
    this.#markdown.write(reply.slice(this.#numDrawn.reply));
    if (ending) this.#markdown.end();
    this.#numDrawn = { reply: reply.length, thoughts: thoughts.length };

    const state = ending ?? (!isConnected ? "reconnecting" : reply ? "streaming" : thoughts ? "thinking" : "waiting");
    this.node.dataset.state = state;
    this.node.ariaBusy = !ending;
    setText(this.#part("state"), STATES[state] ?? "");
    setText(this.#part("measures"), measures(this.#turn).join(" · "));
    setText(this.#part("problem"), problem);
    setText(this.button("regenerate"), ending === "failed" ? "Try again" : "Regenerate");
    this.button("continue").hidden = !reply || ending === "stop";
    this.#part("copy").hidden = !reply;
  }

  /** Thoughts are open until the reply begins, unless the person has opened or closed them. */
  #drawThoughts() {
    const { reply, thoughts } = this.#turn;
    const more = thoughts.slice(this.#numDrawn.thoughts);
    if (more) this.#part("thoughts p").append(more);
    this.#part("thoughts").hidden = !thoughts.trim();
    if (this.#foldsByItself) this.#part("thoughts").open = !reply;
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }
}

/** Only the final event has counts. Until then an event stands for a token, as nearly all do. */
function measures({ numEvents, milliseconds, usage }) {
  if (!numEvents) return [];
  const numTokens = usage?.completion_tokens ?? numEvents;
  const parts = [`${usage ? "" : "about "}${numTokens} token${numTokens === 1 ? "" : "s"}`];
  const cameAtOnce = !(milliseconds >= 20);
  if (!cameAtOnce) parts.push(`${((1000 * (numTokens - 1)) / milliseconds).toFixed(1)} tokens/s`);
  if (usage) parts.push(`${usage.prompt_tokens_details?.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
  return parts;
}
