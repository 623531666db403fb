// The settings, each a string under its own key. The API key lasts as long as the tab.
//
// They are read anew for every use, so what one tab saves holds in all of them.

const DEFAULTS = {
  system: "",
  temperature: "0.7",
  top_p: "0.9",
  top_k: "",
  repetition_penalty: "",
  max_tokens: "",
  seed: "",
  thinking: "",
  key: "",
};
export const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"];

const unsaved = {}; // What the browser would not store lasts as long as the page.
const storageOf = (name) => (name === "key" ? sessionStorage : localStorage);

export const defaultSetting = (name) => DEFAULTS[name];

export function setting(name) {
  try {
    return unsaved[name] ?? storageOf(name).getItem(`triolet.${name}`) ?? DEFAULTS[name];
  } catch {
    return DEFAULTS[name];
  }
}

/** Change the settings in `values` and no others, and return whether the browser stored them all. */
export function saveSettings(values) {
  for (const [name, value] of Object.entries(values)) {
    try {
      storageOf(name).setItem(`triolet.${name}`, value);
      delete unsaved[name];
    } catch {
      unsaved[name] = value;
    }
  }
  return Object.keys(values).every((name) => !(name in unsaved));
}

/** The key, if it is one that a header can hold. */
export const apiKey = () => setting("key").match(/^\s*([!-~]*)\s*$/)?.[1] ?? "";
