// Turns a question, the turns before it and the settings into the body of a request.

import { model } from "../server/model.js";
import { readPictures } from "../storage/chats.js";
import { NUMBERS, setting } from "../storage/settings.js";

/** The model sees what the person sees, a stopped reply too, but no question without a reply. */
export const answered = (turns) => turns.filter((turn) => turn.reply);

/** If the new `turn` has some of its reply already, the model goes on from there. */
export async function requestBody(earlier, turn) {
  const system = setting("system").trim();
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const each of [...answered(earlier), turn]) {
    messages.push({ role: "user", content: await content(each) });
    if (each.reply) messages.push({ role: "assistant", content: each.reply });
  }
  const given = NUMBERS.filter(setting).map((name) => [name, Number(setting(name))]); // The server has the rest.
  return {
    messages,
    ...Object.fromEntries(given),
    ...(setting("thinking") && { enable_thinking: setting("thinking") === "on" }),
    ...(turn.reply && { continue_final_message: true, add_generation_prompt: false }),
  };
}

/** A chat may have begun with a model that could see, and go on with one that can't. */
async function content({ question, pictureIds }) {
  if (!pictureIds.length || model.canSee === false) return question;
  const pictures = (await readPictures(pictureIds)).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return question ? [...pictures, { type: "text", text: question }] : pictures;
}
