// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

const dialog = byId("key");
const fields = dialog.querySelector("form").elements;
let asking = null;

export const apiKey = () => recall("key", "");

/** Resolves to whether one was given. Callers that ask at the same time share the answer. */
export function askForKey(reason) {
  asking ??= new Promise((resolve) => {
    byId("key-reason").textContent = reason;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "save";
      const onlyInTab = !fields.remember.checked;
      if (isGiven) remember("key", fields.key.value.trim(), { onlyInTab });
      fields.key.value = "";
      asking = null;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return asking;
}
