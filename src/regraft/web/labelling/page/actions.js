// What the person can do. A label counts as given only once the server has saved it.

import { draw, toast } from "./draw.js";
import { GoneError, get, post } from "./server.js";
import { confirmable, isOpen, newScreen, page, shownLabels, targets } from "./state.js";

const MOST_EARLIER_SCREENS = 50;
const earlierScreens = []; // for undo to go back to
let afterChecks = null; // what goes on once the random images that were asked for are answered
let latestOpening = 0;

const ids = (tiles) => tiles.map((tile) => tile.id);

function takeState(state) {
  if (state.notice && state.notice !== page.server?.notice) toast(state.notice);
  page.server = state;
  page.isGone = false;
  for (const { id, labels, skipped, error } of state.tiles) {
    // The model's answer stays as it was first shown, so that it cannot change just before it is confirmed.
    Object.assign(page.screen.tiles.find((tile) => tile.id === id) ?? {}, { labels, skipped, error });
  }
}

function report(error) {
  if (error instanceof GoneError) page.isGone = true;
  else toast(error.message);
}

export async function refresh() {
  try {
    takeState(await get("state", { shown: ids(page.screen.tiles) }));
  } catch (error) {
    report(error);
  }
  draw();
}

/** Follow the server's progress, and fill a view that was waiting for it. */
export async function poll() {
  const before = page.server;
  await refresh();
  const { screen, server } = page;
  if (!server || page.isGone || page.unsaved) return;
  if (!before) return open(...server.place);
  if (page.isLoading) return;
  const hasBetterPicks = screen.view === "start" && !screen.informed && server.hasFeatures && !screen.isTouched;
  const hasNews = ["version", "read", "hasModel", "isFresh"].some((key) => before[key] !== server[key]);
  if (hasBetterPicks || (hasNews && !screen.tiles.length)) await open(screen.view, screen.name);
}

export async function open(view, name = "", start = 0) {
  const opening = ++latestOpening;
  if (view !== "check") afterChecks = null;
  if (view === "offers" && !page.server.classes.some((each) => each.name === name)) name = nextOffer("") ?? "";
  page.isLoading = true;
  draw();
  try {
    const grid = await get("grid", { view, name, start });
    const state = await get("state", { shown: ids(grid.tiles) });
    if (opening !== latestOpening) return;
    earlierScreens.splice(0, earlierScreens.push(page.screen) - MOST_EARLIER_SCREENS);
    page.screen = newScreen(view, name, grid);
    takeState(state);
  } catch (error) {
    report(error);
  }
  page.isLoading = false;
  draw();
}

/** Return the first class after `name` for which there are offers, if there is one. */
function nextOffer(name) {
  const { classes } = page.server;
  const after = classes.findIndex((each) => each.name === name) + 1;
  return [...classes.slice(after), ...classes.slice(0, after)].find((each) => each.offers)?.name;
}

export async function openNextOffer(after = page.screen.view === "offers" ? page.screen.name : "") {
  await open("offers", nextOffer(after) ?? after);
  // The counts were from before the last refit, and are fresh now.
  const { view, name, tiles } = page.screen;
  if (view !== "offers" || tiles.length || !page.server.hasModel) return;
  if (nextOffer(name)) await open("offers", nextOffer(name));
  else await open(page.server.counts.unlabelled > page.server.counts.check ? "unlabelled" : "check");
}

/** Go on from a finished grid. Random images are asked for only here, never between two quick keys. */
async function moveOn() {
  const { view, name, start } = page.screen;
  const { checksDue } = page.server;
  if (view === "check") return afterChecks && !checksDue ? afterChecks() : open("check");
  const isOffersTurn = view === "offers" || (view === "start" && nextOffer(""));
  const goOn = () => (isOffersTurn ? openNextOffer(name) : open(view, name, start));
  if (!checksDue) return goOn();
  afterChecks = goOn;
  return open("check");
}

/** Save an action, and return the server's answer, or null if it was not saved. */
async function save(action) {
  let answer = null;
  page.unsaved += 1;
  draw();
  try {
    answer = await post({ ...action, shown: ids(page.screen.tiles) });
    page.refusal = "";
    takeState(answer);
  } catch (error) {
    if (error instanceof GoneError) page.isGone = true;
    else page.refusal = error.message;
  }
  page.unsaved -= 1;
  draw();
  return answer;
}

/** Save an action on some tiles. The cursor moves on at once, so that keys may come faster than answers. */
async function saveTiles(action, tiles, { labelsOf = () => null, stays = false } = {}) {
  if (page.isLoading || page.isGone || !tiles.length) return;
  const { screen } = page;
  const pendings = tiles.map((tile) => (tile.pending = { labels: labelsOf(tile) }));
  screen.isTouched = true;
  if (!stays && screen.view !== "offers") {
    screen.marked.clear();
    const order = screen.tiles.map((_, step) => (screen.cursor + step) % screen.tiles.length);
    screen.cursor = order.find((position) => isOpen(screen.tiles[position])) ?? screen.cursor;
  }
  const answer = await save(action);
  tiles.forEach((tile, position) => {
    if (tile.pending === pendings[position]) tile.pending = null;
    if (answer && !stays) Object.assign(tile, { isDone: true, draft: null });
    if (answer && action.do === "clear") tile.isDone = false;
  });
  if (!answer) screen.cursor = screen.tiles.indexOf(tiles[0]);
  draw();
  const isFinished = answer && !stays && screen === page.screen && !page.unsaved && !screen.tiles.some(isOpen);
  if (isFinished && screen.view !== "labelled" && !page.isLoading) await moveOn();
}

function saveLabels(tiles, labelsOf, stays = false) {
  const labels = tiles.map((tile) => [tile.id, labelsOf(tile)]);
  return saveTiles({ do: "label", labels }, tiles, { labelsOf, stays });
}

/** Give the targets a class, or switch one of their tags. Tags of an unlabelled image wait for Enter. */
export async function give(name) {
  if (page.isLoading) return;
  const tiles = targets().filter((tile) => !tile.error);
  if (!page.server.isTags) return saveLabels(tiles, () => [name]);
  if (!page.server.classes.some((each) => each.name === name) && !(await addClass(name))) return;
  const isOn = tiles.every((tile) => shownLabels(tile)?.includes(name));
  const switched = (tile) => [...(shownLabels(tile) ?? []).filter((other) => other !== name), ...(isOn ? [] : [name])];
  const isConfirmed = (tile) => tile.labels !== null || tile.pending;
  for (const tile of tiles.filter((each) => !isConfirmed(each))) tile.draft = switched(tile);
  page.screen.isTouched = true;
  draw();
  return saveLabels(tiles.filter(isConfirmed), switched, true);
}

export function confirm() {
  const { view, name, tiles, marked } = page.screen;
  if (view === "offers" && ![...document.images].every((image) => image.complete)) {
    return toast("Some images are still loading. Accept them once you have seen them.");
  }
  const chosen = confirmable();
  const labelsOf = (tile) => shownLabels(tile) ?? [];
  const labels = chosen.map((tile) => [tile.id, labelsOf(tile)]);
  if (view === "offers") {
    const unticked = tiles.filter((tile) => isOpen(tile) && marked.has(tile));
    const action = { do: "accept", name, labels, images: ids(unticked) };
    return saveTiles(action, [...chosen, ...unticked]);
  }
  if (chosen.every((tile) => tile.labels === null && tile.guess)) return saveTiles({ do: "accept", labels }, chosen);
  return saveLabels(chosen, labelsOf);
}

export function skip() {
  const tiles = targets().filter((tile) => tile.labels === null);
  return saveTiles({ do: "skip", images: ids(tiles) }, tiles);
}

export function clear() {
  const tiles = targets().filter((tile) => tile.labels !== null);
  return saveTiles({ do: "clear", images: ids(tiles) }, tiles, { stays: true });
}

export function addClass(name) {
  return save({ do: "add", name });
}

/** Rename, merge or, without a new name, remove a class. The grid is filled afresh, as it may show the old name. */
export async function changeClass(name, newName) {
  if (!(await save(newName === null ? { do: "remove", name } : { do: "rename", name, newName }))) return;
  const { view, name: shown, start } = page.screen;
  await open(view, shown === name ? (newName ?? "") : shown, start);
}

export async function undo() {
  const classesBefore = page.server.classes.map((each) => each.name);
  const answer = await save({ do: "undo" });
  if (!answer) return;
  const isUndone = (tile) => answer.undone.includes(tile.id);
  const screen = [...earlierScreens, page.screen].findLast((each) => each.tiles.some(isUndone));
  const hasNewName = answer.classes.some((each) => !classesBefore.includes(each.name));
  if (!screen || hasNewName) return open(page.screen.view, page.screen.name, page.screen.start);
  latestOpening += 1;
  Object.assign(page, { screen, isLoading: false });
  screen.cursor = screen.tiles.findIndex(isUndone);
  for (const tile of screen.tiles) tile.isDone &&= !isUndone(tile) && !screen.marked.has(tile);
  await refresh();
}
