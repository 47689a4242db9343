// The box in which a question is written.

import { attachmentItems, readAttachment } from "./attachments.js";
import { asMessageBox, byId, isComposing } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { recall, remember } from "./preferences.js";

const draft = byId("draft");
const resize = asMessageBox(draft);
let attachments = [];
let reading = Promise.resolve();

export const hasAttachments = () => attachments.length > 0;
const keepDraft = () => remember("draft", draft.value, { onlyInTab: true });

/** `onSend` returns whether it took the question. */
export function setUp({ onSend, onStop, seesImages }) {
  draft.value ||= recall("draft", "");
  if (draft.value) resize();
  draft.oninput = keepDraft;
  const attach = (files) => {
    dismiss("attachment");
    for (const file of files) reading = reading.then(() => add(file, seesImages()));
  };
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    await reading;
    const isEmpty = !draft.value.trim() && !attachments.length;
    if (isEmpty || !onSend({ text: draft.value, attachments })) return;
    draft.value = "";
    keepDraft();
    resize();
    show([]);
  };
  byId("stop").onclick = onStop;
  byId("attach").onclick = () => byId("attach-file").click();
  byId("attach-file").onchange = ({ target }) => {
    attach(target.files);
    target.value = "";
  };
  draft.onpaste = (event) => {
    // A spreadsheet's cells come both as text and as a picture.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attach(event.dataTransfer.files);
  };
  document.addEventListener("keydown", (event) => {
    const isTaken = event.defaultPrevented || isComposing(event);
    if (event.key === "Escape" && !isTaken && !document.querySelector(":modal")) onStop();
  });
}

export function showBusy(isBusy) {
  const [shown, hidden] = (isBusy ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (document.activeElement === hidden) focus();
  shown.hidden = false;
  hidden.hidden = true;
}

/** On a phone, that would bring up the keyboard over the reply. */
export function focus() {
  if (!matchMedia("(pointer: coarse)").matches) draft.focus();
}

async function add(file, seesImages) {
  try {
    const attachment = await readAttachment(file);
    if (attachment.image && !seesImages) throw new Error("this model cannot take images");
    show([...attachments, attachment]);
  } catch (error) {
    notify("attachment", `${file.name} was not attached: ${error.message}.`);
  }
}

function show(own) {
  attachments = own;
  const remove = (removed) => {
    show(attachments.filter((other) => other !== removed));
    focus();
  };
  byId("attached").replaceChildren(...attachmentItems(attachments, remove));
}
