// Builds the elements that several views share. Strings always become text, and never markup.

export const byId = (id) => document.getElementById(id);

/** Children that are false, null or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#icon-${name}`);
  svg.ariaHidden = "true";
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", ariaLabel: label, title: label, onclick };
  return element("button", properties, icon(name));
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text);
    announce("Copied");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that another machine serves over plain HTTP has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  document.execCommand("copy");
  document.removeEventListener("copy", fill);
}

/** Says it to screen readers alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Makes a text area grow with its text, and Enter submit its form. Returns what resizes it. */
export function asMessageBox(area) {
  const resize = () => {
    area.style.height = "auto";
    area.style.height = `${area.scrollHeight}px`;
  };
  area.addEventListener("input", resize);
  area.addEventListener("keydown", (event) => {
    // A touch keyboard has no Shift-Enter, so there Enter breaks the line.
    const isTouch = matchMedia("(hover: none) and (pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouch) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
  return resize;
}

/** Whether the key belongs to an input method. Safari ends the composition before the key. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
