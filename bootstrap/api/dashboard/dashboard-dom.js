// Builds and updates elements, and formats numbers. Text only ever enters the page as text nodes.

const MOST_NAMES = 3;

export const byId = (id) => document.getElementById(id);
export const address = (url) => url.replace(/^http:\/\//, "");
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.append(...children.filter(Boolean));
  return set(element, attributes);
}

export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export const keyed = (key, element) => set(element, { "data-key": key });

// Changes only what differs, so that a selection, the focus or an opened detail survives an update.
// An element with a key is matched by that, and any other by its position.
export function patch(old, ...wanted) {
  const children = wanted.filter(Boolean);
  const keyOf = (node) => node?.dataset?.key;
  const byKey = new Map([...old.childNodes].filter(keyOf).map((node) => [keyOf(node), node]));
  children.forEach((child, index) => {
    const here = old.childNodes[index] ?? null;
    const present = keyOf(child) ? byKey.get(keyOf(child)) : !keyOf(here) && here;
    byKey.delete(keyOf(child));
    if (!present || present.nodeName !== child.nodeName) old.insertBefore(child, here);
    else if (child.nodeType === Node.TEXT_NODE) {
      if (present.data !== child.data) present.data = child.data;
    } else {
      if (present !== here) old.insertBefore(present, here);
      copyAttributes(child, present);
      patch(present, ...child.childNodes);
    }
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) {
    if (name !== "open" && !from.hasAttribute(name)) to.removeAttribute(name);
  }
  for (const { name, value } of from.attributes) {
    if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
}

export const say = (id, text) => patch(byId(id), new Text(text));

export function some(names) {
  const more = names.length - MOST_NAMES;
  return names.slice(0, MOST_NAMES).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

export function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

export function age(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${Math.round(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))} s`;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const isMissing = (value) => value === null || value === undefined;

export function amount(value) {
  if (isMissing(value)) return "–";
  return compact.format(value < 1 ? Number(value.toPrecision(2)) : value);
}

export const percent = (share) => (isMissing(share) ? "–" : `${Math.round(100 * share)}%`);
export const clock = (epoch) => new Date(epoch * 1000).toLocaleTimeString("en-GB");

export function duration(seconds) {
  if (isMissing(seconds)) return "–";
  if (seconds >= 0.9995) return `${Number(seconds.toPrecision(3))} s`;
  return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}
