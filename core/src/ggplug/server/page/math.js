// Finds TeX in Markdown, and shows it as MathML, which browsers draw by themselves.

import DOMPurify from "./vendor/dompurify/purify.es.mjs";

const DISPLAYED = /^(?:\$\$([^]+?)\$\$|\\\[([^]+?)\\\])/;
const ALONE = /^ {0,3}(?:\$\$((?:(?!\$\$)[^])+)\$\$|\\\[((?:(?!\\\])[^])+)\\\]) *(?:\n|$)/;
// A dollar with space inside it, or a digit or a letter after it, is a price or a variable's.
const INLINE = /^(?:\$(?!\s)([^$\n`]+?)(?<!\s)\$(?!\w)|\\\((.+?)\\\))/;

// A few words of these could take all of the tab's memory, whenever the chat is opened.
const UNBOUNDED = [
  /\\(?:[egx]?def|(?:future)?let|(?:new|renew|provide)command)(?![a-zA-Z])/,
  /(?<!\\end\{)align(?:ed)?at(?!\*?\}\s*\{\d\d?\})/,
];

const BOX_STYLE = /^(?:padding|border)(?:-top|-right|-bottom|-left)?:[\w. ]+$/;
const SANITIZING = {
  USE_PROFILES: { mathMl: true },
  ADD_ATTR: ["class"],
  FORBID_TAGS: ["mglyph"],
  FORBID_ATTR: ["href", "id", "style"],
  RETURN_DOM_FRAGMENT: true,
};

/** Marked's extensions. They leave the source in an element, for `typeset` to replace. */
export function mathSyntax(escaped) {
  const syntax = (name, level, pattern, mode) => ({
    name,
    level,
    start: level === "inline" ? (source) => source.search(/\$|\\[[(]/) : undefined,
    tokenizer(source) {
      const found = pattern.exec(source);
      return found ? { type: name, raw: found[0], tex: found[1] ?? found[2] } : undefined;
    },
    renderer: ({ tex }) => `<code data-math="${mode}">${escaped(tex)}</code>`,
  });
  return [
    syntax("mathAlone", "block", ALONE, "display"),
    syntax("mathInline", "inline", INLINE, "inline"),
    syntax("mathDisplayed", "inline", DISPLAYED, "display"),
  ];
}

/** TeX that cannot be read stays as its source. */
export function typeset(source) {
  const displayMode = source.dataset.math === "display";
  const options = { displayMode, throwOnError: true, maxSize: [10, 100] };
  try {
    if (UNBOUNDED.some((pattern) => pattern.test(source.textContent))) {
      throw new Error("TeX that defines macros, or has 100 columns or more, is not drawn");
    }
    const markup = temml.renderToString(source.textContent, options);
    // The page's policy forbids styles in markup. Those that draw boxes and rules are set here.
    const math = DOMPurify.sanitize(markup.replaceAll(' style="', ' data-style="'), SANITIZING);
    for (const part of math.querySelectorAll("[data-style]")) {
      const rules = part.dataset.style.split(";").filter((rule) => BOX_STYLE.test(rule));
      part.style.cssText = rules.join(";");
    }
    source.replaceWith(math);
  } catch (error) {
    source.title = error.message;
  }
}
