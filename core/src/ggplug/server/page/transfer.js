// Exports chats to a file, and imports them from one.

import { VERSION, asCopy, isChat } from "./chat.js";
import { element } from "./dom.js";
import * as store from "./store.js";

const FORMAT = "ggplug-chats";

const portable = ({ id, title, updated, messages, last }) => ({
  id,
  title,
  updated,
  messages,
  last,
});

export async function exportChats(ids) {
  const chats = (await Promise.all(ids.map(store.load))).filter(Boolean);
  // In parts, since chats with many images may pass the longest string that a browser holds.
  const parts = chats.map(
    (chat, index) => `${index ? "," : ""}\n${JSON.stringify(portable(chat))}`,
  );
  const head = `{"format":"${FORMAT}","version":${VERSION},"chats":[`;
  const name = chats.length === 1 ? chats[0].title : FORMAT;
  const href = URL.createObjectURL(
    new Blob([head, ...parts, "\n]}"], { type: "application/json" }),
  );
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Resolves to how many chats were new. One that differs from its namesake becomes a copy. */
export async function importChats(file) {
  const refusal = (cause) => new Error(`${file.name} was not imported: ${cause}.`);
  const given = await new Response(file).json().catch(() => null);
  if (given?.format !== FORMAT || !Array.isArray(given.chats)) {
    throw refusal("it is not an export of this page");
  }
  if (given.version !== VERSION) throw refusal(`its version is ${given.version}; update ggplug`);
  const damaged = given.chats.findIndex((chat) => !isChat(chat));
  if (damaged >= 0) throw refusal(`its chat ${damaged + 1} is damaged`);

  let added = 0;
  for (const chat of given.chats) {
    const own = await store.load(chat.id);
    if (JSON.stringify(own?.messages) === JSON.stringify(chat.messages)) continue;
    await store.save(own ? { ...portable(chat), ...asCopy(chat) } : portable(chat));
    added += 1;
  }
  return added;
}
