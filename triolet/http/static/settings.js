// The settings dialog. The API key lasts as long as the tab; the rest is kept for later visits.

import { byId } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const { key, system } = form.elements;

export const apiKey = () => (key.validity.valid ? key.value.trim() : "");
export const systemPrompt = () => system.value.trim();
export const onSettingsClosed = (listener) => dialog.addEventListener("close", listener);

/** The sampling fields of a request. An empty one is left to the server. */
export function sampling() {
  const given = fields.filter((field) => field.type === "number" && field.value);
  return Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
}

export function askForKey() {
  key.ariaInvalid = "true";
  if (!dialog.open) dialog.showModal();
  key.focus();
  key.select();
}

function withStorage(action) {
  try {
    for (const field of fields) action(field === key ? sessionStorage : localStorage, `triolet.${field.name}`, field);
  } catch {
    // Where storage is blocked, settings last as long as the page.
  }
}

withStorage((storage, name, field) => (field.value = storage.getItem(name) ?? field.value));
const save = () => withStorage((storage, name, field) => storage.setItem(name, field.value));
form.addEventListener("input", save);
onSettingsClosed(() => {
  key.ariaInvalid = null;
  save(); // Reset changes the fields without an input event.
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  dialog.close();
});
byId("open-settings").addEventListener("click", () => dialog.showModal());
byId("enter-key").addEventListener("click", askForKey);
