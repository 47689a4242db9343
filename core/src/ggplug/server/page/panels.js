// A panel is a column of a wide window, and a drawer over a narrow one.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

/** `name` starts the ids of the panel and its button. It is a column from `width` on. */
export function panel(name, { width, startsOpen, onOpen = () => {} }) {
  const [dialog, toggle] = [byId(`${name}-panel`), byId(`${name}-toggle`)];
  const wide = matchMedia(`(min-width: ${width})`);
  const set = (isOpen) => {
    if (!isOpen) dialog.close();
    else if (wide.matches)
      dialog.open = true; // Unlike show(), it leaves the focus alone.
    else dialog.showModal();
    toggle.ariaExpanded = String(isOpen);
    if (isOpen) onOpen();
  };
  const choose = (isOpen) => {
    if (wide.matches) remember(name, isOpen);
    set(isOpen);
    if (!isOpen) toggle.focus();
  };
  wide.onchange = () => {
    dialog.close();
    set(wide.matches && recall(name, startsOpen));
  };
  toggle.onclick = () => choose(!dialog.open);
  dialog.querySelector("[data-closes]").onclick = () => choose(false);
  dialog.onclose = () => (toggle.ariaExpanded = String(dialog.open));
  const closeDrawer = () => wide.matches || set(false);
  dialog.onclick = ({ target, clientX }) => {
    const { left, right } = dialog.getBoundingClientRect();
    if (target === dialog && (clientX < left || clientX > right)) closeDrawer();
  };
  wide.onchange();
  return { closeDrawer };
}
