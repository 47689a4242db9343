// Messages above the composer. Each topic has one at most, which stays until it is dismissed.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map();

/** `actions` maps a button's label to what it does. */
export function notify(topic, text, actions = {}) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const notice = element(
    "div",
    { className: "notice" },
    element("p", {}, text),
    Object.entries(actions).map(([label, onclick]) =>
      element("button", { className: "outlined", onclick }, label),
    ),
    iconButton("close", "Dismiss", () => dismiss(topic)),
  );
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
