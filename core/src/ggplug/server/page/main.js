// Joins the parts of the page around the chat on show, whose id is the address's fragment.

import { add, branch, newChat } from "./chat.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";
import { tokensOf } from "./message.js";
import * as models from "./models.js";
import { dismiss, notify } from "./notices.js";
import { panel } from "./panels.js";
import * as plan from "./plan.js";
import * as replies from "./replies.js";
import * as settings from "./settings.js";
import * as sidebar from "./sidebar.js";
import * as store from "./store.js";
import * as thread from "./thread.js";
import { throttled } from "./throttle.js";

let chat = newChat();

const find = async (id) => replies.chats().find((own) => own.id === id) ?? store.load(id);
const addressOf = (id) => (id ? `#${encodeURIComponent(id)}` : location.pathname);

function draw() {
  const live = replies.inProgress(chat);
  thread.show(chat, live, {
    onEdit: ({ parent, attachments }, text) => ask(parent, { text, attachments }),
    onRetry: ({ parent }) => canAnswer() && answer(parent),
    onChange: redraw,
  });
  composer.showBusy(Boolean(live));
}

const drawSoon = throttled(draw);

function drawPlan() {
  if (!byId("plan-panel").open) return;
  plan.show(models.chosen(), tokensOf(branch(chat).findLast((own) => own.timings)?.timings));
}

function redraw() {
  document.title = chat.title ? `${chat.title} · ggplug` : "ggplug";
  history.replaceState(null, "", addressOf(chat.messages.length ? chat.id : ""));
  draw();
  drawPlan();
  sidebar.show();
}

async function openFromAddress() {
  // Unlike decodeURIComponent, it takes an address that was cut short.
  const id = new URLSearchParams(`id=${location.hash.slice(1)}`).get("id");
  chat = (id && (await find(id))) || newChat();
  redraw();
  thread.follow();
}

function canAnswer() {
  dismiss("busy");
  if (replies.inProgress(chat)) notify("busy", "Stop the reply first, or wait for its end.");
  else if (!models.chosen())
    models.refresh(); // It shows the cause.
  else return true;
  return false;
}

function ask(parent, question) {
  if (!canAnswer()) return false;
  add(chat, parent, { role: "user", ...question });
  answer(chat.last);
  return true;
}

async function answer(parent) {
  const { id, status } = models.chosen();
  let isLoading = status.value !== "loaded";
  const done = replies.start(chat, parent, id, settings.current(), (reply) => {
    if (isLoading && reply.context) {
      isLoading = false;
      models.refresh();
    }
    drawSoon();
  });
  redraw();
  thread.follow();
  composer.focus();
  await done;
  draw();
  dismiss("busy");
  models.refresh(); // It draws the plan too.
}

const chatsPanel = panel("chats", { width: "48rem", startsOpen: true });
panel("plan", { width: "68rem", startsOpen: false, onOpen: drawPlan });
for (const button of document.querySelectorAll(".sheet [data-closes]")) {
  button.onclick = () => button.closest("dialog").close();
}
settings.setUp();
models.setUp(drawPlan);
composer.setUp({
  // An imported chat may end with a question, which the new one then stands beside.
  onSend: (question) => {
    const last = chat.messages[chat.last];
    return ask(last?.role === "user" ? last.parent : chat.last, question);
  },
  onStop: () => replies.stop(chat),
  seesImages: models.seesImages,
});
sidebar.setUp({
  current: () => chat,
  async onOpen(id) {
    history.pushState(null, "", addressOf(id));
    chatsPanel.closeDrawer();
    await openFromAddress();
    composer.focus();
  },
  async onRename(id, title) {
    const renamed = id === chat.id ? chat : await find(id);
    await store.save(Object.assign(renamed, { title }));
    redraw();
  },
  async onDelete(ids) {
    await Promise.all(replies.chats().map((own) => ids.includes(own.id) && replies.stop(own)));
    await store.remove(ids);
    if (ids.includes(chat.id)) chat = newChat();
    redraw();
  },
});

store.events.addEventListener("change", () => {
  if (!store.hasUnsaved()) dismiss("storage");
  sidebar.show();
});
store.events.addEventListener("elsewhere", async ({ detail: id }) => {
  const fresh = id === chat.id && (await store.load(id));
  if (id === chat.id && !replies.inProgress(chat)) chat = fresh || newChat();
  redraw();
});
store.events.addEventListener("fork", ({ detail: copy }) => {
  notify("fork", `Another tab changed this chat too, so this tab's is now “${copy.title}”.`);
  redraw();
});
store.events.addEventListener("failure", ({ detail: error }) => {
  const cause = {
    QuotaExceededError: "the browser's storage is full, until you delete some",
    VersionError: "a newer ggplug has stored those here",
  }[error.name];
  const text = `Chats are not being saved (${cause ?? error.message.replace(/\.$/, "")}). Export them before you leave.`;
  notify("storage", text, { "Export all": sidebar.exportAll });
});

addEventListener("popstate", openFromAddress);
addEventListener("beforeunload", (event) => {
  const isWriting = composer.hasAttachments() || thread.isEditing();
  if (isWriting || store.hasUnsaved() || replies.chats().length) event.preventDefault();
});
addEventListener("unhandledrejection", ({ reason }) => notify("failure", String(reason)));
openFromAddress();
models.refresh();
