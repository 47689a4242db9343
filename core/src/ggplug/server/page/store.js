// Keeps chats in IndexedDB, which all tabs share.
//
// Each write gives a chat a new `revision`. A tab whose copy is of an older one saves it as a chat
// of its own, so no tab overwrites another's work. A chat that cannot be written stays in memory.

import { VERSION, asCopy, newId } from "./chat.js";
import { openDB } from "./vendor/idb/index.js";

const NAME = "ggplug";
const otherTabs = new BroadcastChannel(NAME);
const unsaved = new Set();
let queue = Promise.resolve();

/** Emits `change` (here), `elsewhere` (in another tab), `fork` and `failure`, with a `detail`. */
export const events = new EventTarget();
const emit = (kind, detail) => events.dispatchEvent(new CustomEvent(kind, { detail }));
otherTabs.onmessage = ({ data }) => emit("elsewhere", data);

const database = (async () =>
  openDB(NAME, VERSION, {
    upgrade(opened) {
      // The list is read from the index's keys, without any chat's images.
      const chats = opened.createObjectStore("chats", { keyPath: "id" });
      chats.createIndex("listing", ["updated", "title"]);
    },
    blocking: async () => (await database).close(), // A newer page waits to upgrade it.
  }))();
database.catch(() => {}); // Each use reports it.

export const hasUnsaved = () => unsaved.size > 0;

/** Each chat's `id`, `title` and `updated`, the newest first. */
export async function list() {
  const found = new Map();
  try {
    let cursor = await (await database).transaction("chats").store.index("listing").openKeyCursor();
    for (; cursor; cursor = await cursor.continue()) {
      const [updated, title] = cursor.key;
      found.set(cursor.primaryKey, { id: cursor.primaryKey, title, updated });
    }
  } catch (error) {
    emit("failure", error); // Those in memory can still be listed and exported.
  }
  for (const chat of unsaved) found.set(chat.id, chat);
  return [...found.values()].sort((one, other) => other.updated - one.updated);
}

export async function load(id) {
  await queue;
  const held = [...unsaved].find((chat) => chat.id === id);
  return held ?? (await database.catch(() => null))?.get("chats", id);
}

/** Never fails: `failure` tells of a chat that is only in memory. */
export function save(chat) {
  return inTurn(() => write(chat));
}

export function remove(ids) {
  return inTurn(async () => {
    for (const chat of unsaved) if (ids.includes(chat.id)) unsaved.delete(chat);
    const opened = await database.catch(() => null);
    for (const id of ids) {
      await opened?.delete("chats", id);
      otherTabs.postMessage(id);
    }
    for (const chat of [...unsaved]) await write(chat); // There may be room now.
  });
}

function inTurn(work) {
  const done = queue.then(work).finally(() => emit("change"));
  queue = done.catch(() => {});
  return done;
}

async function write(chat) {
  try {
    const { store, done } = (await database).transaction("chats", "readwrite");
    const identity = { id: chat.id, revision: newId() };
    const put = async () => {
      const stored = await store.get(chat.id);
      if (stored && stored.revision !== chat.revision) Object.assign(identity, asCopy(chat));
      await store.put({ ...chat, ...identity });
    };
    await Promise.all([put(), done]);
    const isFork = identity.id !== chat.id;
    Object.assign(chat, identity);
    unsaved.delete(chat);
    otherTabs.postMessage(chat.id);
    if (isFork) emit("fork", chat);
  } catch (error) {
    unsaved.add(chat);
    emit("failure", error);
  }
}
