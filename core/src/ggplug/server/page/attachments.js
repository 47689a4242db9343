// Reads and shows the images and text files of a question.

import { element, icon, iconButton } from "./dom.js";

// A larger photo is shrunk, since it is stored, and sent again with each turn.
const LARGEST_IMAGE_BYTES = 1 << 20;
const LONGEST_SIDE = 2048;
const LARGEST_TEXT_BYTES = 4 << 20;

/** Resolves to `{name, image}` with a data: URL, or to `{name, text}`. */
export async function readAttachment(file) {
  const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  const content = isImage ? { image: await readImage(file) } : { text: await readText(file) };
  return { name: file.name, ...content };
}

async function readImage(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error("this browser cannot read it; save it as JPEG or PNG");
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  if (file.size <= LARGEST_IMAGE_BYTES && /jpeg|png|gif|webp/.test(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onloadend = () => (reader.error ? reject(reader.error) : resolve(reader.result));
      reader.readAsDataURL(file);
    });
  }
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function readText(file) {
  if (file.size > LARGEST_TEXT_BYTES) throw new Error("it is no image, and larger than 4 MiB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  let text = null;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {}
  if (text === null || text.includes("\0")) throw new Error("it is no image, and no UTF-8 text");
  if (!text.trim()) throw new Error("it is empty");
  return text.replace(/\r\n?/g, "\n").replace(/\n$/, "");
}

export function attachmentItems(attachments, onRemove = null) {
  return attachments.map((own) =>
    element(
      "li",
      {},
      own.image
        ? element("img", { src: own.image, alt: own.name })
        : element("span", {}, icon("file"), own.name),
      onRemove && iconButton("close", `Remove ${own.name}`, () => onRemove(own)),
    ),
  );
}
