// A chat as it is stored and exported. docs/page.md lists its fields.
//
// Its messages form a tree, so that an edit or a retry loses nothing. Each names its parent by
// its index, and `last` is the end of the branch on show.

export const VERSION = 1;
const TITLE_LENGTH = 60;

// A page over plain HTTP has no crypto.randomUUID.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (word) => word.toString(36)).join("");

export const newChat = () => ({ id: newId(), title: "", updated: 0, messages: [], last: null });

/** The fields that set a second version of a chat apart from the first. */
export const asCopy = (chat) => ({ id: newId(), title: `${chat.title} (copy)` });

/** Adds a message after the one at the index `parent`, and shows its branch. */
export function add(chat, parent, fields) {
  const message = { parent, ...fields };
  chat.last = chat.messages.push(message) - 1;
  const subject = message.text.trim() || message.attachments?.[0]?.name || "";
  chat.title ||= Array.from(subject.slice(0, 500).replace(/\s+/g, " "))
    .slice(0, TITLE_LENGTH)
    .join("");
  return message;
}

/** The messages from the first to the one at the index `last`. */
export function branch(chat, last = chat.last) {
  const messages = [];
  for (let at = last; at !== null; at = chat.messages[at].parent) messages.push(chat.messages[at]);
  return messages.reverse();
}

export const versionsOf = (chat, message) =>
  chat.messages.filter((other) => other.parent === message.parent);

/** Later prompts leave out such a reply and its question, which might be refused again. */
export const isRefusal = (reply) => Boolean(reply?.error && !reply.text);

/** Shows the newest branch through this message. */
export function choose(chat, message) {
  let at = chat.messages.indexOf(message);
  while (at >= 0) {
    chat.last = at;
    at = chat.messages.findLastIndex((other) => other.parent === chat.last);
  }
}

/** Whether a value from a file can be shown and continued. */
export function isChat(chat) {
  const isIndex = (index, end) => Number.isInteger(index) && index >= 0 && index < end;
  const areTexts = (...values) => values.every((value) => typeof value === "string");
  const isAttachment = (own) =>
    areTexts(own?.name) && (own.image ? /^data:image\//.test(own.image) : areTexts(own.text));
  const isMessage = (own, index) =>
    (own?.parent === null || isIndex(own?.parent, index)) &&
    own.role === (chat.messages[own.parent]?.role === "user" ? "assistant" : "user") &&
    areTexts(own.text, own.reasoning ?? "", own.error ?? "", own.model ?? "", own.finish ?? "") &&
    [own.context, own.forgotten, own.unseen, own.pace].every((n) => Number.isFinite(n ?? 0)) &&
    Object.values(own.timings ?? {}).every(Number.isFinite) &&
    Array.isArray(own.attachments ?? []) &&
    (own.attachments ?? []).every(isAttachment);
  return (
    areTexts(chat?.id, chat?.title) &&
    /^\P{Surrogate}+$/u.test(chat.id) && // It goes into an address.
    Number.isFinite(chat.updated) &&
    Array.isArray(chat.messages) &&
    chat.messages.every(isMessage) &&
    isIndex(chat.last, chat.messages.length)
  );
}
