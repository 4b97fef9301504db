// Making and changing elements. Users' text only ever enters a page as text, never as markup.

const TOAST_MS = 7000;
const HUES = [250, 45, 150, 335, 95, 295, 200, 20, 125, 270];
const drawnFrom = new WeakMap();
let toastTimer;

export const $ = (selector) => document.querySelector(selector);
export const number = (count) => count.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const { dataset = {}, ...others } = properties;
  const made = Object.assign(document.createElement(tag), others);
  Object.assign(made.dataset, dataset);
  made.append(...children.filter(Boolean));
  return made;
}

/** Replace a parent's children if the data that they show has changed, and keep the keyboard's focus in place. */
export function fill(parent, data, makeChildren) {
  const key = JSON.stringify(data);
  if (drawnFrom.get(parent) === key) return;
  drawnFrom.set(parent, key);
  const focused = [...parent.querySelectorAll("button")].indexOf(document.activeElement);
  parent.replaceChildren(...makeChildren().filter(Boolean));
  parent.querySelectorAll("button")[focused]?.focus();
}

export function write(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

export function toast(text) {
  Object.assign($("#toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), TOAST_MS);
}

/** Return the hue in oklch of the class at this position. */
export const hue = (position) => HUES[position % HUES.length] + 17 * Math.floor(position / HUES.length);
