// Shows a chat's branch, and follows its end unless the reader has scrolled away.

import { branch, choose, versionsOf } from "./chat.js";
import { byId } from "./dom.js";
import { messageView } from "./message.js";

const NEAR_END = 40; // In pixels.
const [thread, scroller, toEnd] = ["thread", "scroller", "to-end"].map(byId);
let shown = []; // Each has a `message`, its `view`, and whether it `wasLive`.
let follows = true;
let lastTop = 0;

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  // A reply may grow between a scroll and its event, so only a move upward lets go.
  if (scrollHeight - scrollTop - clientHeight < NEAR_END) follows = true;
  else if (scrollTop < lastTop) follows = false;
  lastTop = scrollTop;
  toEnd.hidden = follows;
};
toEnd.onclick = follow;
const resizing = new ResizeObserver(() => follows && follow());
resizing.observe(thread);
resizing.observe(scroller);

export const isEditing = () => Boolean(thread.querySelector(".editor"));

export function follow() {
  follows = toEnd.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
}

/** `live` is the message in progress. `actions` has `onEdit`, `onRetry` and `onChange`. */
export function show(chat, live, actions) {
  const messages = branch(chat);
  const changed = shown.findIndex(({ message }, index) => message !== messages[index]);
  if (changed >= 0) for (const { view } of shown.splice(changed)) view.element.remove();
  for (const message of messages.slice(shown.length)) {
    const view = messageView(message, {
      versions: () => versionsOf(chat, message),
      onChoose: (version) => switchTo(chat, version, actions),
      onEdit: (text) => actions.onEdit(message, text),
      onRetry: () => actions.onRetry(message),
    });
    shown.push({ message, view, wasLive: true });
    thread.append(view.element);
  }
  for (const own of shown) {
    if (own.wasLive) own.view.update((own.wasLive = own.message === live));
  }
  byId("welcome").hidden = messages.length > 0;
}

function switchTo(chat, version, actions) {
  const label = document.activeElement.ariaLabel;
  choose(chat, version);
  actions.onChange();
  // The button that had the focus went with its message.
  const { view } = shown.find(({ message }) => message === version);
  const buttons = [...view.element.querySelectorAll("footer button:enabled")];
  (buttons.find((button) => button.ariaLabel === label) ?? buttons[0])?.focus();
}
