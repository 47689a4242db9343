// The model picker.

import * as api from "./api.js";
import { byId, element } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { recall, remember } from "./preferences.js";

const picker = byId("model");
let cards = [];
let onChange;

export const chosen = () => cards.find((card) => card.id === picker.value);
export const seesImages = () => chosen()?.architecture.input_modalities.includes("image") ?? false;

export function setUp(given) {
  onChange = given;
  picker.onchange = () => {
    remember("model", picker.value);
    showState();
  };
}

/** Lists the models again. None is loaded until it is asked a question. */
export async function refresh() {
  try {
    const { data } = await api.get("v1/models");
    cards = data.filter((card) => card.architecture.output_modalities.includes("text"));
    if (cards.length) dismiss("models");
    else notify("models", "The server has no model that chats. ggplug pull gets one.", RETRY);
  } catch (error) {
    notify("models", error.message, RETRY);
  }
  const isLoaded = (card) => card.status.value === "loaded";
  const wanted = [picker.value, recall("model"), cards.find(isLoaded)?.id, cards[0]?.id];
  const [loaded, others] = [true, false].map((kind) =>
    cards.filter((card) => isLoaded(card) === kind).map(({ id }) => new Option(id, id)),
  );
  const groups = [
    element("optgroup", { label: "Loaded" }, loaded),
    element("optgroup", { label: "Not loaded" }, others),
  ];
  picker.replaceChildren(...groups.filter((group) => group.children.length));
  picker.value = wanted.find((id) => cards.some((card) => card.id === id));
  showState();
}

const RETRY = { "Try again": refresh };

function showState() {
  const state = chosen()?.status.value ?? "missing";
  const label = `The model is ${state}`;
  Object.assign(byId("model-state"), { className: state, title: label, ariaLabel: label });
  onChange();
}
