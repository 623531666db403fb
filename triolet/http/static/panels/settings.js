// The settings dialog. It saves only on Save, and only the fields that were changed in it.

import { byId } from "../dom.js";
import { defaultSetting, saveSettings, setting } from "../storage/settings.js";
import { openDialog } from "./dialogs.js";
import { watch } from "./monitor.js";
import { clearProblem, offerUndo } from "./notices.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
let before = new Map(); // What each field had when the dialog opened.

const readChanges = () => fields.filter((field) => field.value !== before.get(field)).map(({ name, value }) => [name, value]);
export const hasUnsavedSettings = () => dialog.open && readChanges().length > 0;

/** Open the dialog at the field `name`, if one is given, and say why if there is a `reason`. */
export function openSettings(name, reason = "") {
  if (!dialog.open) fillAndOpen();
  Object.assign(byId("settings-reason"), { hidden: !reason, textContent: reason });
  for (const field of fields) field.ariaInvalid = field.name === name ? "true" : null;
  form.elements[name]?.focus();
  form.elements[name]?.select();
}

export const askForKey = (reason) => openSettings("key", reason);

function fillAndOpen() {
  for (const field of fields) field.value = setting(field.name);
  before = new Map(fields.map((field) => [field, field.value]));
  openDialog(dialog, () => save(readChanges()), () => discard(readChanges()));
}

function save(changes) {
  if (!changes.length) return;
  const previous = changes.map(([name]) => [name, setting(name)]);
  const isStored = apply(changes);
  clearProblem();
  const text = isStored ? "The settings were saved." : "This browser can’t store the settings, so they last only as long as this tab.";
  offerUndo(text, () => apply(previous));
}

function apply(changes) {
  const isStored = saveSettings(Object.fromEntries(changes));
  watch(); // The key may have changed.
  return isStored;
}

function discard(changes) {
  if (!changes.length) return;
  offerUndo("Your changes to the settings were discarded.", () => {
    openSettings();
    for (const [name, value] of changes) form.elements[name].value = value;
  });
}

byId("reset-settings").addEventListener("click", () => {
  for (const field of fields) if (field.name !== "key") field.value = defaultSetting(field.name);
});
byId("open-settings").addEventListener("click", () => openSettings());
byId("enter-key").addEventListener("click", () => askForKey(byId("pool-notice").textContent));
