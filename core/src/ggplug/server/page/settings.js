// The settings' dialog. Its fields are named as the API's are, but for `system` and `theme`.

import * as api from "./api.js";
import { byId } from "./dom.js";
import { askForKey } from "./key.js";
import * as models from "./models.js";
import { recall, remember } from "./preferences.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

/** The `system` message, and the `options` of a request. */
export function current() {
  const { system, theme, ...options } = recall("settings", {});
  return { system, options };
}

export function setUp() {
  applyTheme();
  addEventListener("storage", applyTheme);
  byId("open-settings").onclick = open;
  byId("change-key").onclick = async () => {
    if (await askForKey("Leave it empty to forget the key.")) models.refresh();
  };
  form.onsubmit = () => {
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    const given = fields.filter((field) => field.value.trim());
    remember("settings", Object.fromEntries(given.map((field) => [field.name, valueOf(field)])));
    applyTheme();
  };
}

function applyTheme() {
  document.documentElement.dataset.theme = recall("settings", {}).theme ?? "";
}

async function open() {
  const stored = recall("settings", {});
  for (const field of fields) field.value = stored[field.name] ?? "";
  showDefaults({});
  dialog.showModal();
  const model = models.chosen();
  if (model?.status.value !== "loaded") return;
  const props = await api.get("props", { model: model.id, autoload: false }).catch(() => null);
  showDefaults(props?.default_generation_settings.params ?? {});
}

function showDefaults(defaults) {
  for (const field of fields.filter((own) => own.type === "number")) {
    const value = defaults[field.name];
    const unset = { seed: "Random", max_tokens: "No limit" }[field.name];
    field.placeholder = value >= 0 ? Number(value.toPrecision(12)) : ((value && unset) ?? "");
  }
}
