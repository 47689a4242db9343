// The replies in progress, one for each chat at most. They go on while another chat is on show.

import { add } from "./chat.js";
import { announce } from "./dom.js";
import { generate } from "./generate.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 2000; // What a crash of the tab may lose of a reply.
const running = new Map();

export const chats = () => [...running.keys()];
export const inProgress = (chat) => running.get(chat)?.message;

/** Answers the message at the index `parent`. `onChange` gets the reply as it grows. */
export function start(chat, parent, model, settings, onChange) {
  const message = add(chat, parent, { role: "assistant", model, text: "", reasoning: "" });
  const stopper = new AbortController();
  const save = () => store.save(Object.assign(chat, { updated: Date.now() }));
  const run = async () => {
    await save();
    await generate(chat, message, settings, stopper.signal, () => {
      if (Date.now() - chat.updated > SAVE_EVERY_MS) save();
      onChange(message);
    });
    await save();
    running.delete(chat);
    announce(message.error ?? message.text);
  };
  running.set(chat, { message, stopper, done: run() });
  announce("Generating");
  return running.get(chat).done;
}

/** Resolves once what there is of the reply is saved. */
export async function stop(chat) {
  const reply = running.get(chat);
  reply?.stopper.abort();
  await reply?.done;
}
