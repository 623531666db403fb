// What the server says of its model. The values are undefined until it has answered.

import { byId } from "../dom.js";
import { call } from "./api.js";

export const model = { name: undefined, canSee: undefined };

export async function learnModel(signal) {
  const [{ id, input_modalities = [] }] = (await call("v1/models", { signal })).data;
  Object.assign(model, { name: id, canSee: input_modalities.includes("image") });
  byId("model").textContent = id;
  document.body.dataset.canSee = model.canSee;
}
