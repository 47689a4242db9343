// The list of chats, and what can be done with them.

import { announce, byId, counted, element, iconButton } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import * as store from "./store.js";
import { exportChats, importChats } from "./transfer.js";

const DAY_MS = 86_400_000;
const AGES = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Last 7 days", 7],
  ["Earlier", Infinity],
];
let actions;
let drawn = "";

const allIds = async () => (await store.list()).map((chat) => chat.id);
export const exportAll = async () => exportChats(await allIds());

/** `given` has `current()`, `onOpen(id)`, `onRename(id, title)` and `onDelete(ids)`. */
export function setUp(given) {
  actions = given;
  byId("search").oninput = show;
  byId("new-chat").onclick = () => actions.onOpen("");
  byId("export-all").onclick = exportAll;
  byId("delete-all").onclick = async () => {
    const ids = await allIds();
    if (ids.length && confirm(`Delete ${counted(ids.length, "chat")}?`)) actions.onDelete(ids);
  };
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = async ({ target }) => {
    const [file] = target.files;
    target.value = "";
    dismiss("import");
    try {
      notify("import", `Imported ${counted(await importChats(file), "new chat")}.`);
    } catch (error) {
      notify("import", error.message);
    }
  };
}

export async function show() {
  const all = await store.list();
  const wanted = byId("search").value.trim().toLowerCase();
  const midnight = new Date().setHours(0, 0, 0, 0);
  const chats = all
    .filter(({ title }) => title.toLowerCase().includes(wanted))
    .map(({ id, title, updated }) => {
      const [age] = AGES.find(([, days]) => updated >= midnight - days * DAY_MS);
      return { id, title, age, isCurrent: id === actions.current().id };
    });
  // A reply is saved as it grows, which must not take the focus from the list.
  if (drawn === (drawn = JSON.stringify([chats, all.length]))) return;
  const focused = byId("chats").querySelector(":focus")?.closest("li").dataset.id;
  const groups = AGES.flatMap(([age]) => {
    const items = chats.filter((chat) => chat.age === age).map(item);
    return items.length ? [element("h2", {}, age), element("ul", {}, items)] : [];
  });
  const none = element("p", {}, all.length ? "No title matches." : "No chats yet.");
  byId("chats").replaceChildren(...(groups.length ? groups : [none]));
  if (focused) {
    (
      byId("chats").querySelector(`[data-id="${CSS.escape(focused)}"] a`) ?? byId("new-chat")
    ).focus();
  }
}

function item({ id, title, isCurrent }) {
  const href = `#${encodeURIComponent(id)}`;
  const link = element("a", { href, title, dir: "auto", ariaCurrent: String(isCurrent) }, title);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    actions.onOpen(id);
  };
  const rename = () => {
    const given = prompt("The chat's title", title)?.trim();
    if (given) actions.onRename(id, given);
  };
  const remove = async () => {
    if (!confirm(`Delete “${title}”?`)) return;
    await actions.onDelete([id]);
    announce("Deleted");
  };
  const made = element(
    "li",
    {},
    link,
    iconButton("edit", "Rename", rename),
    iconButton("export", "Export", () => exportChats([id])),
    iconButton("delete", "Delete", remove),
  );
  made.dataset.id = id;
  return made;
}
