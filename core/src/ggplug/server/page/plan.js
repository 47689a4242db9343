// Draws a loaded model's plan: what sits on which device, and how full each is.

import * as api from "./api.js";
import { byId, counted, element } from "./dom.js";

const COLOURS = 4; // As many as plan.css has for devices.
let latest = 0;

/** `card` is the model's in /v1/models, and `tokens` are those of the chat on show. */
export async function show(card, tokens) {
  const turn = ++latest;
  let parts = [
    element("p", {}, "The model is not loaded. Its plan shows once you ask it something."),
  ];
  try {
    if (card?.status.value === "loaded") {
      parts = sections(await api.get("plan", { model: card.id }), tokens);
    }
  } catch (error) {
    parts = [element("p", { className: "error" }, error.message)];
  }
  if (turn === latest) byId("plan").replaceChildren(...parts);
}

function sections(plan, tokens) {
  const colours = Object.fromEntries(
    plan.memory.map(({ name }, index) => [name, `device-${index % COLOURS}`]),
  );
  const used = Math.min(tokens, plan.context);
  return [
    section("Layers", plan.layers, layerMap(plan, colours)),
    ...plan.memory.map((memory) => deviceSection(plan, memory, colours[memory.name])),
    section(
      "Context",
      `${used.toLocaleString("en")} of ${counted(plan.context, "token")}`,
      bar(
        [["This chat", used, "state"]],
        plan.context,
        `This chat takes ${counted(used, "token")}`,
      ),
    ),
  ];
}

function section(title, figure, ...content) {
  const heading = element("h3", {}, title, element("span", {}, String(figure)));
  return element("section", {}, heading, ...content);
}

/** A cell for each layer. Its lower half is that of its experts' device. */
function layerMap({ layers, devices }, colours) {
  const cells = Array.from({ length: layers }, (_, layer) => {
    const home = devices.find((device) => device.layers.includes(layer)).name;
    const experts = devices.find((device) => device.experts.includes(layer))?.name ?? home;
    const title = `Layer ${layer} on ${home}${experts === home ? "" : `, its experts on ${experts}`}`;
    const halves = [home, experts].map((name) => element("i", { className: colours[name] }));
    return element("span", { title }, halves);
  });
  return element("div", { className: "layers", ariaHidden: "true" }, cells);
}

function deviceSection(plan, { name, description, total_bytes: total, free_bytes: free }, colour) {
  const [own, draft, projector] = [plan.devices, plan.draft, plan.projector].map((devices) =>
    devices?.find((device) => device.name === name),
  );
  const parts = [
    ["Weights", own?.weight_bytes, "weights"],
    ["Cache", own?.state_bytes, "state"],
    ["Scratch", own && own.scratch_bytes + own.stream_bytes, "scratch"],
    ["Draft model", draft?.total_bytes, "draft"],
    ["Projector", projector?.total_bytes, "projector"],
  ].filter(([, bytes]) => bytes);
  const taken = parts.reduce((sum, [, bytes]) => sum + bytes, 0);
  parts.push(["Other use", Math.max(total - free - taken, 0), "others"]);
  const rows = [
    ...parts,
    ["Free", free, "free"],
    ...(own?.paged_bytes ? [["Paged from the disk", own.paged_bytes, "free"]] : []),
  ].flatMap(([label, bytes, className]) => [
    element("dt", {}, element("i", { className }), label),
    element("dd", {}, size(bytes)),
  ]);
  const fullness = `${total ? Math.round((100 * (total - free)) / total) : 0}% of ${size(total)}`;
  return section(
    element("b", {}, element("i", { className: colour }), name),
    fullness,
    element("p", {}, description),
    own && element("p", { className: "holds" }, holdings(own)),
    bar(parts, total, `${fullness} is in use`),
    element("dl", {}, rows),
  );
}

function bar(parts, total, ariaLabel) {
  const pieces = parts
    .filter(([, amount]) => amount)
    .map(([title, amount, className]) => {
      const piece = element("i", { className, title });
      piece.style.width = `${(100 * amount) / total}%`;
      return piece;
    });
  return element("div", { className: "bar", role: "img", ariaLabel }, pieces);
}

function holdings({ embedding, layers, experts, output }) {
  const held = [
    embedding && "embedding",
    layers.length && spans(layers),
    experts.length && `experts of ${spans(experts)}`,
    output && "output",
  ];
  return `Holds ${held.filter(Boolean).join(", ") || "single nodes"}`;
}

/** Such as "layers 0–3, 7". */
function spans(layers) {
  const firsts = layers.filter((layer) => !layers.includes(layer - 1));
  const lasts = layers.filter((layer) => !layers.includes(layer + 1));
  const runs = firsts.map((first, at) => (first === lasts[at] ? first : `${first}–${lasts[at]}`));
  return `layer${layers.length > 1 ? "s" : ""} ${runs.join(", ")}`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
