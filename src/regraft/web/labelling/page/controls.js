// Keys and clicks, and the start of the page.

import * as actions from "./actions.js";
import { $, draw, toast } from "./draw.js";
import { columns, currentTile, page, tabs, targets } from "./state.js";

const POLL_MS = 700;
let onNamed = null; // receives the name from the dialog, or null for "Remove class"

function moveCursor(step, isSelecting) {
  const { screen } = page;
  const position = screen.cursor + step;
  if (!screen.tiles[position]) return;
  if (isSelecting && screen.view !== "offers") markBetween(screen.cursor, position);
  screen.cursor = position;
}

function markBetween(from, to) {
  const { tiles, marked } = page.screen;
  for (const tile of tiles.slice(Math.min(from, to), Math.max(from, to) + 1)) marked.add(tile);
}

function toggleMark() {
  const { marked } = page.screen;
  if (currentTile() && !marked.delete(currentTile())) marked.add(currentTile());
}

function toggleAll() {
  const { screen } = page;
  screen.marked = new Set(screen.marked.size === screen.tiles.length ? [] : screen.tiles);
}

function turnPage(step) {
  const { view, name, start, size, total, tiles } = page.screen;
  // What has been labelled here has left the view, and the rest has moved up.
  const gone = view === "labelled" || step < 0 ? 0 : tiles.filter((tile) => tile.isDone).length;
  const next = start + step * size;
  if (view !== "check" && next < total && next > -size) actions.open(view, name, Math.max(0, next - gone));
}

function openView(view) {
  return actions.open(view, view === page.screen.view ? page.screen.name : "");
}

function turnView(step) {
  const views = tabs();
  openView(views.at((views.indexOf(page.screen.view) + step) % views.length));
}

function toggleZoom() {
  if ($("#zoomed").open) return $("#zoomed").close();
  $("#zoomed").classList.remove("magnified");
  $("#zoomed").showModal();
  $("#zoomed").focus();
}

function askName({ title, hint, value = "", isRemovable = false }, then) {
  $("#naming h2").textContent = title;
  $("#naming p").textContent = hint;
  $("#naming-remove").hidden = !isRemovable;
  $("#naming input").value = value;
  onNamed = then;
  $("#naming").showModal();
  $("#naming input").select();
}

function answerName(name) {
  if (name === "") return;
  $("#naming").close();
  onNamed(name);
}

const typedIn = (input) => input.value.normalize().replace(/\s+/g, " ").trim();

function labelByName() {
  const count = targets().length;
  const title = `Label ${count > 1 ? `${count} images` : "this image"} as`;
  if (count) askName({ title, hint: "Choose a name from the list, or type a new one." }, actions.give);
}

function rename(name) {
  const isRemovable = !page.server.classes.find((each) => each.name === name).count;
  const hint = "To merge it into another class, give it that one's name.";
  askName({ title: `Rename “${name}”`, hint, value: name, isRemovable }, (newName) => actions.changeClass(name, newName));
}

const findSimilar = () => currentTile() && actions.open("similar", currentTile().name);
const refill = () => actions.open(page.screen.view, page.screen.name, page.screen.start);
const showKeys = () => $("#keys").showModal();

const KEYS = {
  arrowleft: (event) => moveCursor(-1, event.shiftKey),
  arrowright: (event) => moveCursor(1, event.shiftKey),
  arrowup: (event) => moveCursor(-columns(), event.shiftKey),
  arrowdown: (event) => moveCursor(columns(), event.shiftKey),
  " ": toggleMark,
  a: toggleAll,
  escape: () => page.screen.view !== "offers" && page.screen.marked.clear(),
  enter: actions.confirm,
  s: actions.skip,
  delete: actions.clear,
  backspace: actions.clear,
  u: actions.undo,
  z: toggleZoom,
  m: () => $("#zoomed").classList.toggle("magnified"),
  f: findSimilar,
  o: () => actions.openNextOffer(),
  r: refill,
  n: () => $("#new-class").focus(),
  "/": labelByName,
  "[": () => turnView(-1),
  "]": () => turnView(1),
  pageup: () => turnPage(-1),
  pagedown: () => turnPage(1),
  "?": showKeys,
};
for (let position = 0; position < 10; position++) {
  KEYS[(position + 1) % 10] = () => page.server.classes[position] && actions.give(page.server.classes[position].name);
}

// By a button's id, or by the command that a repeated button carries with its name.
const BUTTONS = {
  undo: actions.undo,
  help: showKeys,
  better: refill,
  "to-offers": () => actions.openNextOffer(),
  earlier: () => turnPage(-1),
  later: () => turnPage(1),
  "label-as": labelByName,
  zoom: toggleZoom,
  similar: findSimilar,
  skip: actions.skip,
  confirm: actions.confirm,
  copy: () => navigator.clipboard.writeText(page.server.command).then(() => toast("The command is copied.")),
  "naming-save": () => answerName(typedIn($("#naming input"))),
  "naming-remove": () => answerName(null),
  "naming-cancel": () => $("#naming").close(),
  "keys-close": () => $("#keys").close(),
  view: openView,
  give: actions.give,
  offer: (name) => actions.open("offers", name),
  rename,
};

document.addEventListener("keydown", (event) => {
  if (!page.server || page.isGone || event.target.matches("input, select") || $("#naming").open || $("#keys").open) return;
  let key = event.key.toLowerCase();
  // AltGr, which types [ and ] on many keyboards, arrives as Ctrl with Alt.
  if (event.metaKey || (event.ctrlKey && !event.altKey)) key = event.shiftKey ? "" : { z: "u", a: "a" }[key];
  else if (event.altKey && !"[]".includes(key)) return;
  const isForButton = event.target.matches("button") && (key === "enter" || key === " ");
  if (!Object.hasOwn(KEYS, key) || isForButton || (key === "escape" && $("#zoomed").open)) return;
  event.preventDefault();
  // A key that is held down must not confirm images that nobody has seen.
  if (event.repeat && !key.startsWith("arrow")) return;
  if (event.target.matches("button")) $("#grid").focus();
  page.screen.isTouched = true;
  KEYS[key](event);
  draw();
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button || !page.server) return;
  // The second half of a double click would land on the next image or offer.
  if (event.detail > 1 && button.id === "confirm") return;
  if (!button.closest("dialog")) $("#grid").focus();
  BUTTONS[button.dataset.command ?? button.id](button.dataset.name);
  draw();
});

$("#grid").addEventListener("click", (event) => {
  const node = event.target.closest(".tile");
  if (!node) return;
  const { screen } = page;
  const position = Number(node.dataset.position);
  if (event.shiftKey) markBetween(screen.cursor, position);
  Object.assign(screen, { cursor: position, clicked: position, isTouched: true });
  if (!event.shiftKey) toggleMark();
  draw();
});

// In an offer, pointing and one key correct an image, which teaches the model far more than unticking it.
function followPointer(event) {
  const { screen } = page;
  if (screen.view !== "offers" || $("dialog[open]")) return;
  // On its way to a class on the left, the pointer crosses other images. The class is meant for the clicked one.
  const position = event.type === "pointerleave" ? screen.clicked : event.target.closest(".tile")?.dataset.position;
  if (position === undefined || Number(position) === screen.cursor) return;
  screen.cursor = Number(position);
  draw();
}
for (const type of ["pointerover", "pointermove", "pointerleave"]) $("#grid").addEventListener(type, followPointer);

$("#grid").addEventListener("dblclick", () => {
  toggleZoom();
  draw();
});

$("#zoomed div").addEventListener("click", () => $("#zoomed").classList.toggle("magnified"));
$("#zoomed div").addEventListener("pointermove", ({ currentTarget, clientX, clientY }) => {
  const { left, top } = currentTarget.getBoundingClientRect();
  $("#zoomed img").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
});

$("#filter").addEventListener("change", ({ target }) => {
  $("#grid").focus();
  actions.open(page.screen.view, target.value);
});

$("#new-class").addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  const name = typedIn(event.target);
  const { classes } = page.server;
  // The field stays open for the next name. While it is empty, a class's number labels as it does anywhere else.
  const isClassKey = /^[1-9]$/.test(event.key) && classes[event.key - 1] && !classes.some((each) => /^\d/.test(each.name));
  if (event.key === "Enter" && name) {
    actions.addClass(name);
  } else if (event.key === "Escape" || (!name && (event.key === "Enter" || event.key.startsWith("Arrow") || isClassKey))) {
    event.preventDefault();
    $("#grid").focus();
    if (isClassKey) KEYS[event.key]();
  } else {
    return;
  }
  event.target.value = "";
});

$("#naming input").addEventListener("keydown", (event) => {
  if (event.isComposing || event.key !== "Enter") return;
  event.preventDefault();
  answerName(typedIn(event.target));
});

window.addEventListener("beforeunload", (event) => page.unsaved && event.preventDefault());

async function keepPolling() {
  try {
    await actions.poll();
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

$("#grid").focus();
keepPolling();
