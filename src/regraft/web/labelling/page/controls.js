// Keys and clicks, and the start of the page. No letter is a shortcut, so that a typed name can never act.

import * as actions from "./actions.js";
import { $, toast } from "./dom.js";
import { ask, draw, watchSight } from "./draw.js";
import { columns, confirmable, currentTile, isBlocked, marks, page, tabs, targets } from "./state.js";

const POLL_MS = 700;
const GLANCE_MS = 400; // for which an image must have been in view before a key can be meant for it
const LOOK_MS = 1000; // the same for a whole grid
const TYPING_MS = 700; // between two keys of one name
const LONGEST_PREFIX = 5; // keys before a name's first letter, as in "2024 model"
let prefix = { text: "", at: -Infinity, answers: [] };

/** Return an action that does nothing unless the person has had time to see what it acts on. */
function onceSeen(act, isOfGrid = () => false) {
  return (...values) => {
    watchSight();
    if (page.sight && performance.now() - page.shownAt >= (isOfGrid() ? LOOK_MS : GLANCE_MS)) return act(...values);
    if (isOfGrid()) page.shownAt = performance.now(); // however often Enter is pressed, the grid must be looked at
    $("#grid").scrollIntoView({ block: "nearest" });
    toast("Nothing was saved, as this screen had only just come into view.");
  };
}
const give = onceSeen((name) => actions.give(name));
const skip = onceSeen(actions.skip);
const clear = onceSeen(actions.clear);
const confirm = onceSeen(actions.confirm, () => !page.isZoomed && (page.screen.view === "offers" || confirmable().length > 1));

function moveCursor(step, isSelecting) {
  const { screen } = page;
  const from = screen.tiles.indexOf(currentTile());
  const position = from < 0 ? 0 : from + step;
  if (!screen.tiles[position]) return;
  if (isSelecting && screen.view !== "offers") markBetween(from, position);
  Object.assign(screen, { cursor: position, pointed: undefined });
}

/** Return those of the tiles that are marked together. Labelled ones are not, but in the view that holds nothing else. */
function inBulk(tiles) {
  return tiles.filter((tile) => page.screen.view === "labelled" || (tile.labels === null && !tile.pending));
}

function markBetween(from, to) {
  const tiles = page.screen.tiles.slice(Math.max(0, Math.min(from, to)), Math.max(from, to) + 1);
  for (const tile of inBulk(tiles)) marks().add(tile.id);
}

function toggleMark() {
  if (currentTile() && !marks().delete(currentTile().id)) marks().add(currentTile().id);
}

function toggleAll() {
  const tiles = inBulk(page.screen.tiles);
  const areMarked = tiles.every((tile) => marks().has(tile.id));
  for (const tile of page.screen.tiles) marks().delete(tile.id);
  if (!areMarked) for (const tile of tiles) marks().add(tile.id);
}

function turnPage(step) {
  const { view, name, start, total, tiles, pages } = page.screen;
  if (view === "check" || page.isLoading) return;
  if (step < 0 && pages.length) actions.open(view, name, pages.slice(0, -1));
  if (step > 0 && start + tiles.length < total) actions.open(view, name, [...pages, tiles.map((tile) => tile.id)]);
}

function openView(view) {
  return actions.open(view, view === page.screen.view ? page.screen.name : "");
}

function turnView(step) {
  const views = tabs();
  openView(views.at((views.indexOf(page.screen.view) + step) % views.length));
}

function zoom() {
  const { screen } = page;
  if (page.isZoomed) return $("#zoomed").classList.toggle("magnified");
  Object.assign(screen, { cursor: Math.max(0, screen.tiles.indexOf(currentTile())), pointed: undefined });
  page.isZoomed = true;
}

function answer(name) {
  if (name === "" && !$("#asking input").hidden) return;
  $("#asking").close();
  page.onAnswer(name);
}

const typedIn = (input) => input.value.normalize().replace(/\s+/g, " ").trim();

const labelByName = onceSeen(() => {
  const tiles = targets();
  const title = `Label ${tiles.length > 1 ? `${tiles.length} images` : "this image"} as`;
  const hint = "Choose a name from the list, or type a new one.";
  if (tiles.length) ask({ title, hint, value: "" }, (name) => actions.giveNamed(name, tiles));
});

function rename(name) {
  const isRemovable = !page.server.classes.find((each) => each.name === name).count;
  const hint = "To merge it into another class, give it that one's name.";
  ask({ title: `Rename “${name}”`, hint, value: name, isRemovable }, (newName) => actions.changeClass(name, newName));
}

/** Let the key that is being pressed go into the field for a new class, after the few that came just before it. */
async function startName(isContinued) {
  const { text, answers } = isContinued && prefix.text.length <= LONGEST_PREFIX ? prefix : { text: "", answers: [] };
  prefix = { text: "", at: -Infinity, answers: [] };
  page.isZoomed = false;
  page.screen.selected.clear();
  draw();
  $("#new-class").focus();
  $("#new-class").value = text.trimStart();
  if (await actions.takeBack(answers)) toast(`“${text}” is taken as the start of a name, so what it did is undone.`);
}

const findSimilar = () => currentTile() && actions.open("similar", currentTile().name);
const showKeys = () => $("#keys").showModal();

const KEYS = {
  ArrowLeft: (event) => moveCursor(-1, event.shiftKey),
  ArrowRight: (event) => moveCursor(1, event.shiftKey),
  ArrowUp: (event) => moveCursor(-columns(), event.shiftKey),
  ArrowDown: (event) => moveCursor(columns(), event.shiftKey),
  " ": toggleMark,
  "Ctrl+a": toggleAll,
  Escape: () => (page.isZoomed ? (page.isZoomed = false) : page.screen.selected.clear()),
  Enter: confirm,
  "-": skip,
  Delete: clear,
  Backspace: clear,
  "Ctrl+z": actions.undo,
  "+": zoom,
  "=": zoom,
  "*": findSimilar,
  ">": () => actions.openNextOffer(),
  "/": labelByName,
  "[": () => turnView(-1),
  "]": () => turnView(1),
  PageUp: () => turnPage(-1),
  PageDown: () => turnPage(1),
  "?": showKeys,
};
for (let position = 0; position < 10; position++) {
  KEYS[(position + 1) % 10] = () => give(page.server.classes[position].name);
}

// By a button's id, or by the command that a repeated button carries with its name.
const BUTTONS = {
  undo: actions.undo,
  help: showKeys,
  restore: () => actions.save({ do: "restore", name: page.server.question.about }),
  agree: () => actions.save({ do: "agree", name: page.server.question.about }),
  better: actions.refill,
  "to-offers": () => actions.openNextOffer(),
  earlier: () => turnPage(-1),
  later: () => turnPage(1),
  "label-as": labelByName,
  zoom,
  "zoom-close": () => (page.isZoomed = false),
  similar: findSimilar,
  skip,
  clear,
  confirm,
  copy: () => navigator.clipboard.writeText(page.server.command).then(() => toast("The command is copied.")),
  "asking-yes": () => answer(typedIn($("#asking input"))),
  "asking-remove": () => answer(null),
  "asking-cancel": () => $("#asking").close(),
  "keys-close": () => $("#keys").close(),
  view: openView,
  give,
  offer: (name) => actions.open("offers", name),
  rename,
};

document.addEventListener("keydown", (event) => {
  if (!page.server || isBlocked() || event.target.matches("input, select") || $("#asking").open || $("#keys").open) return;
  // AltGr, which types [ and ] on many keyboards, arrives as Ctrl with Alt.
  const isControl = event.metaKey || (event.ctrlKey && !event.altKey);
  const key = isControl ? `Ctrl+${event.shiftKey ? "" : event.key.toLowerCase()}` : event.key;
  if (event.altKey && !"[]".includes(key)) return;
  if (event.target.matches("button") && (key === "Enter" || key === " ")) return event.repeat && event.preventDefault();
  const isContinued = performance.now() - prefix.at < TYPING_MS;
  const isIdleDigit = /^\d$/.test(key) && !page.server.classes[(Number(key) + 9) % 10];
  const isFirstName = key.length === 1 && !page.server.classes.length && key !== "?";
  if (/^(\p{L}|Dead|Process)$/u.test(key) || isIdleDigit || isFirstName) return startName(isContinued);
  if (!isContinued || key.length > 1) prefix = { text: "", at: -Infinity, answers: [] };
  if (key.length === 1) Object.assign(prefix, { text: prefix.text + key, at: performance.now() });
  if (!Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("Arrow")) return;
  if (event.target.matches("button") && !page.isZoomed) $("#grid").focus();
  page.screen.isTouched = true;
  const result = KEYS[key](event);
  if (key.length === 1) prefix.answers.push(result);
  draw();
});

// A button that kept the focus, as after a double click or a press that slid off it, would take the next Space or Enter.
document.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  prefix.at = -Infinity;
  if (!button || !page.server) return;
  const command = button.dataset.command ?? button.id;
  // The second half of a double click would land on the next image, or on what has taken the button's place.
  if (event.detail > 1 && !["earlier", "later"].includes(command)) return;
  if (!button.closest("dialog")) $("#grid").focus();
  BUTTONS[command](button.dataset.name);
  draw();
});

$("#grid").addEventListener("click", (event) => {
  const node = event.target.closest(".tile");
  if (!node) return;
  const { screen } = page;
  const position = Number(node.dataset.position);
  if (event.shiftKey) markBetween(screen.cursor, position);
  Object.assign(screen, { cursor: position, pointed: undefined, isTouched: true });
  if (!event.shiftKey) toggleMark();
  draw();
});

// In an offer, pointing and one key correct an image, which teaches the model far more than unticking it.
function followPointer(event) {
  const { screen } = page;
  if (screen.view !== "offers" || $("dialog[open]")) return;
  const node = event.type === "pointermove" && event.target.closest(".tile");
  const pointed = node ? Number(node.dataset.position) : undefined;
  if (pointed === screen.pointed) return;
  screen.pointed = pointed;
  draw();
}
for (const type of ["pointermove", "pointerleave"]) $("#grid").addEventListener(type, followPointer);

$("#grid").addEventListener("dblclick", (event) => {
  if (event.target.closest(".tile")) zoom();
  draw();
});

$("#zoomed div").addEventListener("click", zoom);
$("#zoomed div").addEventListener("pointermove", ({ currentTarget, clientX, clientY }) => {
  const { left, top } = currentTarget.getBoundingClientRect();
  $("#zoomed img").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
});

$("#filter").addEventListener("change", ({ target }) => {
  $("#grid").focus();
  actions.open(page.screen.view, target.value);
});

$("#new-class").addEventListener("keydown", (event) => {
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  const name = typedIn(event.target);
  event.target.value = "";
  if (event.key === "Enter" && name) actions.save({ do: "add", name }); // the field stays open for the next one
  else $("#grid").focus();
  page.shownAt = performance.now(); // one Enter too many must not reach the grid
  draw();
});

$("#search").addEventListener("keydown", (event) => {
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  if (event.key === "Enter" && typedIn(event.target)) actions.open("search", typedIn(event.target));
  $("#grid").focus();
  page.shownAt = performance.now();
});

$("#asking input").addEventListener("keydown", (event) => {
  if (event.isComposing || event.key !== "Enter") return;
  event.preventDefault();
  answer(typedIn(event.target));
});

for (const type of ["load", "close", "scroll", "visibilitychange"]) document.addEventListener(type, watchSight, true);
window.addEventListener("resize", draw);
window.addEventListener("beforeunload", (event) => (page.unsaved || page.drafts.size) && event.preventDefault());

async function keepPolling() {
  try {
    await actions.poll();
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

$("#grid").focus();
keepPolling();
