// Calls the server. A failure becomes an error whose message gives the cause.

import { apiKey, askForKey } from "./key.js";
import { createParser } from "./vendor/eventsource-parser/index.js";

const serverError = ({ message, code }) =>
  Object.assign(new Error(`The server answered: ${message}`), { code });

export async function get(path, query = {}, signal = null) {
  return (await call(`${path}?${new URLSearchParams(query)}`, { signal })).json();
}

export async function post(path, body, signal) {
  return (await call(path, { method: "POST", body: JSON.stringify(body), signal })).json();
}

/** The events of a streamed completion. */
export async function* stream(path, body, signal) {
  const request = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const reader = (await call(path, request)).body.pipeThrough(new TextDecoderStream()).getReader();
  const events = [];
  const parser = createParser({ onEvent: (event) => events.push(event.data) });
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error("The connection to the server broke before the reply was over.");
    parser.feed(value);
    for (const data of events.splice(0)) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw serverError(event.error);
      yield event;
    }
  }
}

async function call(path, request) {
  for (;;) {
    // Authorization is left to a proxy that has a login of its own.
    const key = apiKey();
    const headers = { "Content-Type": "application/json", ...(key && { "X-Api-Key": key }) };
    const response = await fetch(path, { ...request, headers, cache: "no-store" }).catch(() => {
      request.signal?.throwIfAborted();
      throw new Error("The server cannot be reached. Is ggplug serve still running?");
    });
    if (response.ok) return response;
    const error = await errorOf(response);
    if (error.code !== "invalid_api_key") throw error;
    const reason = key ? "The server refused that key." : "This server needs its API key.";
    if (key === apiKey() && !(await askForKey(reason))) throw new Error(reason);
  }
}

async function errorOf(response) {
  const { error } = (await response.json().catch(() => null)) ?? {};
  const status = `${response.status} ${response.statusText}`.trim();
  return serverError(error?.message ? error : { message: status });
}
