// The views of a question and of a reply. Each has an `element`, and `update(isLive)`.

import { attachmentItems } from "./attachments.js";
import { isRefusal } from "./chat.js";
import { asMessageBox, copyButton, counted, element, iconButton, isComposing } from "./dom.js";
import { showMarkdown } from "./markdown.js";

/** `actions` has `versions()`, `onChoose(version)`, `onEdit(text)` and `onRetry()`. */
export function messageView(message, actions) {
  return (message.role === "user" ? questionView : replyView)(message, actions);
}

function questionView(message, actions) {
  const bubble = element("div", { className: "bubble plain", dir: "auto" }, message.text);
  const edit = iconButton("edit", "Edit", () => {
    const close = () => {
      form.replaceWith(bubble);
      edit.focus();
    };
    const { form, open } = editor(message.text, actions.onEdit, close);
    bubble.replaceWith(form);
    open();
  });
  const footer = element("footer");
  const article = element(
    "article",
    { className: "question" },
    element("h2", { className: "unseen" }, "You"),
    element("ul", { className: "attachments" }, attachmentItems(message.attachments ?? [])),
    bubble,
    footer,
  );
  const update = () =>
    footer.replaceChildren(...switcher(message, actions), copyButton("Copy", message.text), edit);
  return { element: article, update };
}

function editor(text, onSend, onCancel) {
  const area = element("textarea", {
    value: text,
    rows: 1,
    dir: "auto",
    ariaLabel: "Your message",
  });
  const resize = asMessageBox(area);
  const cancel = element("button", { type: "button", onclick: onCancel }, "Cancel");
  const send = element("button", { className: "primary" }, "Send");
  const form = element("form", { className: "editor" }, area, cancel, send);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (area.value.trim()) onSend(area.value);
  };
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || isComposing(event)) return;
    event.preventDefault();
    onCancel();
  };
  const open = () => {
    resize();
    area.focus();
  };
  return { form, open };
}

function replyView(message, actions) {
  const [thoughts, text] = [0, 1].map(() => element("div", { className: "prose" }));
  const summary = element("summary");
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts);
  const showThoughts = () => reasoning.open && showMarkdown(thoughts, message.reasoning);
  reasoning.ontoggle = showThoughts;
  const waiting = element("p", { className: "waiting" });
  const error = element("p", { className: "error" });
  const pace = element("p", { className: "pace" });
  const footer = element("footer");
  const heading = element("h2", { className: "unseen" }, message.model);
  const article = element("article", { className: "reply" });
  article.append(heading, reasoning, text, waiting, error, pace, footer);

  function update(isLive) {
    const isThinking = isLive && !message.text;
    article.ariaBusy = String(isLive);
    reasoning.hidden = !message.reasoning;
    summary.textContent = isThinking ? "Thinking…" : "Reasoning";
    summary.classList.toggle("waiting", isThinking);
    showThoughts();
    showMarkdown(text, message.text);
    waiting.hidden = !isThinking || Boolean(message.reasoning);
    waiting.textContent = message.context ? "Reading…" : "Getting the model ready…";
    error.hidden = !message.error;
    error.textContent = message.error;
    pace.hidden = !isLive || !message.pace;
    pace.textContent = rate(message.pace);
    footer.hidden = isLive;
    if (isLive) return;
    footer.replaceChildren(
      ...switcher(message, actions),
      copyButton("Copy", message.text),
      iconButton("retry", "Retry", actions.onRetry),
      element("p", { className: "facts" }, factsOf(message).map(fact)),
    );
  }
  return { element: article, update };
}

const rate = (value) => `${Number(value).toFixed(value < 100 ? 1 : 0)} tokens/s`;
const fact = ([text, title = ""]) => element("span", { title }, text);

/** Each is a text, and perhaps a longer one to show on hovering. */
function factsOf(reply) {
  const { model, timings, pace, finish, error, context, forgotten, unseen } = reply;
  const isFull = tokensOf(timings) >= context;
  const ends = {
    length: isFull ? "Cut short: the context is full" : "Cut short at the most tokens",
    stopped: "Stopped",
  };
  const end = finish ? ends[finish] : !error && "Unfinished";
  return [
    timings?.predicted_per_second && [rate(timings.predicted_per_second)],
    !timings && pace && [`about ${rate(pace)}`],
    timings?.predicted_n && [counted(timings.predicted_n, "token")],
    timings?.prompt_n && [
      `prompt ${(timings.prompt_ms / 1000).toFixed(2)} s`,
      `${counted(timings.prompt_n, "token")} at ${rate(timings.prompt_per_second)}, ` +
        `and ${timings.cache_n} from the cache`,
    ],
    model && [model],
    end && [end],
    forgotten && [`Forgot ${counted(forgotten, "earlier turn")} to fit the context`],
    unseen && [`Could not see ${counted(unseen, "earlier image")}`],
    isRefusal(reply) && ["Later replies will not see this question"],
  ].filter(Boolean);
}

/** The tokens of a reply and all before it. */
export const tokensOf = (timings) =>
  timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0;

function switcher(message, { versions, onChoose }) {
  const all = versions();
  const at = all.indexOf(message);
  const step = (name, label, version) =>
    Object.assign(
      iconButton(name, label, () => onChoose(version)),
      { disabled: !version },
    );
  if (all.length === 1) return [];
  return [
    step("previous", "Previous version", all[at - 1]),
    element("span", { className: "version" }, `${at + 1}/${all.length}`),
    step("next", "Next version", all[at + 1]),
  ];
}
