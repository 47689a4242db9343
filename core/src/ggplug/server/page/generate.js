// Gets a reply from the server, into a message of a chat.

import * as api from "./api.js";
import { branch, isRefusal } from "./chat.js";

const ROUTE = "v1/chat/completions";

/** Calls `onChange` as `message` grows. A failure ends up in `message.error`. */
export async function generate(chat, message, { system, options }, signal, onChange) {
  try {
    const props = await api.get("props", { model: message.model, autoload: true }, signal);
    const turns = turnsOf(branch(chat, message.parent), props.modalities.vision);
    const request = (forgotten) => ({
      ...options,
      model: message.model,
      messages: [
        ...(system ? [{ role: "system", content: system }] : []),
        ...turns.slice(forgotten).flatMap((turn) => turn.messages),
      ],
    });
    const context = props.default_generation_settings.n_ctx;
    const longest = context - Math.min(context / 4, options.max_tokens ?? context);
    const forgotten = await fewestThatFit(turns.length - 1, async (count) => {
      return (await promptTokens(request(count), signal)) <= longest;
    });
    const unseen = turns.slice(forgotten).reduce((sum, turn) => sum + turn.unseen, 0);
    Object.assign(message, { context, forgotten, unseen });
    onChange();
    const paceNow = pacer();
    for await (const { choices, timings } of api.stream(ROUTE, request(forgotten), signal)) {
      const { delta, finish_reason: finish } = choices[0];
      message.text += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (delta.content || delta.reasoning_content) message.pace = paceNow();
      if (finish) Object.assign(message, { finish, timings });
      onChange();
    }
  } catch (error) {
    if (signal.aborted) message.finish ??= "stopped";
    else message.error = error.message;
  }
}

/** Counts a token, and gives the tokens a second. The server's own figure comes only at the end. */
function pacer() {
  let start = null;
  let tokens = 0;
  return () => {
    start ??= performance.now();
    return (1000 * tokens++) / Math.max(performance.now() - start, 1);
  };
}

/** Each question and its reply as the API's `messages`, and how many images stay `unseen`. */
function turnsOf(messages, seesImages) {
  const turns = [];
  for (let at = 0; at < messages.length; at += 2) {
    const [question, reply] = messages.slice(at, at + 2);
    if (isRefusal(reply)) continue;
    const attachments = question.attachments ?? [];
    // An earlier image must not end the chat for a model without vision. A new one is refused.
    const sent = attachments.filter((own) => !own.image || seesImages || !reply);
    const asked = { role: "user", content: contentOf(question.text, sent) };
    turns.push({
      messages: reply ? [asked, { role: "assistant", content: reply.text }] : [asked],
      unseen: attachments.length - sent.length,
    });
  }
  return turns;
}

function contentOf(text, attachments) {
  const files = attachments.filter((own) => !own.image);
  const whole = [...files.map((file) => `File ${file.name}:\n\n${file.text}`), text].join("\n\n");
  const images = attachments
    .filter((own) => own.image)
    .map((own) => ({ type: "image_url", image_url: { url: own.image } }));
  return images.length ? [...images, { type: "text", text: whole }] : whole;
}

async function promptTokens(request, signal) {
  try {
    return (await api.post(`${ROUTE}/input_tokens`, request, signal)).input_tokens;
  } catch (error) {
    if (error.code === "context_length_exceeded") return Infinity;
    throw error;
  }
}

/** The least count that fits, or else `most`. Nearly always it is 0, so that is tried first. */
async function fewestThatFit(most, fits) {
  let least = 0;
  for (let count = 0; least < most; count = Math.floor((least + most) / 2)) {
    if (await fits(count)) most = count;
    else least = count + 1;
  }
  return most;
}
