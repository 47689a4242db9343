// Small values that outlive the page. Servers under several prefixes of one site each have theirs.

const VERSION = 1;
const ofThisPage = new Map(); // For a browser that refuses storage, or has no room.

const keyOf = (name) => `ggplug.${VERSION}:${location.pathname}:${name}`;

export function recall(name, fallback) {
  if (ofThisPage.has(name)) return ofThisPage.get(name);
  try {
    const key = keyOf(name);
    return JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function remember(name, value, { onlyInTab = false } = {}) {
  try {
    const [kept, other] = onlyInTab
      ? [sessionStorage, localStorage]
      : [localStorage, sessionStorage];
    other.removeItem(keyOf(name));
    kept.setItem(keyOf(name), JSON.stringify(value));
    ofThisPage.delete(name);
  } catch {
    ofThisPage.set(name, value);
  }
}
