// Shows a model's Markdown, which nobody vouches for.
//
// Three things each keep it from loading or running anything: HTML is shown as text and images as
// links; the sanitizer keeps only the tags below; and the server's policy forbids the rest.

import { copyButton, element } from "./dom.js";
import { mathSyntax, typeset } from "./math.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import highlighter from "./vendor/highlight/highlight.min.js";
import { Marked } from "./vendor/marked/marked.esm.js";

const SANITIZING = {
  ALLOWED_TAGS: `a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong
    table tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["align", "href", "start", "data-language", "data-math"],
  ADD_URI_SAFE_ATTR: ["align", "start", "data-language", "data-math"],
  ALLOWED_URI_REGEXP: /^(?:https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const LONGEST_HIGHLIGHTED = 30_000; // A growing block is highlighted again for each frame.

const escaped = (text) => text.replace(/[&<>"']/g, (mark) => `&#${mark.charCodeAt(0)};`);

const marked = new Marked({
  breaks: true,
  extensions: mathSyntax(escaped),
  // With these off, a tag is ordinary text, and the Markdown around it is still read.
  tokenizer: {
    html() {},
    tag(source) {
      const [raw] = /^<br ?\/?>/i.exec(source) ?? []; // A table's cell has no other line break.
      return raw && { type: "br", raw };
    },
  },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image: ({ href, text }) => `<a href="${escaped(href)}">[image: ${escaped(text || href)}]</a>`,
    code({ text, lang }) {
      const language = escaped(lang?.split(/\s/)[0] ?? "");
      return `<pre data-language="${language}"><code>${escaped(text)}</code></pre>`;
    },
  },
});

const sources = new WeakMap();

/** Redraws only the blocks that changed, so a long reply stays quick and keeps its selection. */
export function showMarkdown(container, text) {
  try {
    const tokens = marked.lexer(text);
    const blocks = tokens.filter((token) => !["space", "def"].includes(token.type));
    const links = JSON.stringify(tokens.links);
    blocks.forEach((token, index) => {
      const old = container.children[index];
      if (sources.get(old) === token.raw + links) return;
      const block = blockOf(token);
      sources.set(block, token.raw + links);
      if (old) old.replaceWith(block);
      else container.append(block);
    });
    while (container.children.length > blocks.length) container.lastChild.remove();
  } catch {
    // Quotes or lists that nest thousands deep overflow the parser's stack.
    container.replaceChildren(element("div", { className: "plain" }, text));
  }
}

function blockOf(token) {
  const content = DOMPurify.sanitize(marked.parser([token]), SANITIZING);
  const block = element("div", { dir: "auto" }, content);
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  block.querySelectorAll("pre").forEach(frameCode);
  block.querySelectorAll("[data-math]").forEach(typeset);
  return block;
}

function frameCode(pre) {
  const { language } = pre.dataset;
  const text = pre.textContent;
  if (language && highlighter.getLanguage(language) && text.length <= LONGEST_HIGHLIGHTED) {
    const spans = { ALLOWED_TAGS: ["span"], ALLOWED_ATTR: ["class"], RETURN_DOM_FRAGMENT: true };
    const { value } = highlighter.highlight(text, { language });
    pre.firstChild.replaceChildren(DOMPurify.sanitize(`<span>${value}</span>`, spans));
  }
  const caption = element("figcaption", {}, language || "text", copyButton("Copy the code", text));
  const frame = element("figure", { className: "code", dir: "ltr" }, caption);
  pre.replaceWith(frame);
  frame.append(pre);
}
