// What the person can do. A label counts as given only once the server has saved it.

import { toast } from "./dom.js";
import { ask, draw } from "./draw.js";
import { GoneError, get, post } from "./server.js";
import { confirmable, isBlocked, isOpen, marks, newScreen, page, shownLabels, targets } from "./state.js";

const MOST_EARLIER_SCREENS = 50;
const earlierScreens = []; // for undo to go back to
let afterChecks = null; // what goes on once the random images that were asked for are answered
let latestOpening = 0;
let hasSeenOffers = false;
let takingBack = null; // later actions wait for it, or it would undo them instead

const ids = (tiles) => tiles.map((tile) => tile.id);
const hasClassAsName = (view) => view === "offers" || view === "labelled";
export const isClass = (name) => page.server.classes.some((each) => each.name === name);

function takeState(state) {
  page.server = state;
  page.isGone = false;
  const todaysNames = (names) => [...new Set(names.map((name) => (isClass(name) ? name : state.renamed[name])))].filter(isClass);
  for (const [id, tags] of page.drafts) page.drafts.set(id, todaysNames(tags));
  for (const { id, labels, skipped, error } of state.tiles) {
    const tile = page.screen.tiles.find((each) => each.id === id);
    if (!tile) continue;
    if (labels !== null && tile.labels === null) page.screen.selected.delete(id); // it was labelled elsewhere
    // The model's answer stays as it was first shown, so that it cannot change just before it is confirmed.
    Object.assign(tile, { labels, skipped, error, guess: tile.guess && todaysNames(tile.guess) });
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
  const isUnused = screen.view === "start" && !screen.isTouched && !server.counts.labelled && !hasSeenOffers;
  if (isUnused && nextOffer("") && !document.activeElement.matches("input")) return openNextOffer();
  const hasBetterPicks = screen.view === "start" && !screen.informed && server.hasFeatures && !screen.isTouched;
  const hasNews = ["version", "read", "hasModel", "isFresh", "search", "searched"].some((key) => before[key] !== server[key]);
  const hasLostItsClass = hasClassAsName(screen.view) && screen.name && !isClass(screen.name);
  if (hasBetterPicks || hasLostItsClass || (hasNews && !screen.tiles.length)) await refill();
}

export const refill = () => open(page.screen.view, page.screen.name, page.screen.pages);

export async function open(view, name = "", pages = []) {
  const opening = ++latestOpening;
  if (view !== "check") afterChecks = null;
  hasSeenOffers ||= view === "offers";
  if (hasClassAsName(view) && !isClass(name)) {
    const fallback = view === "offers" ? nextOffer("") : "";
    const renamed = [page.server.renamed[name]].find(isClass);
    if (renamed && !page.unticked.has(renamed)) page.unticked.set(renamed, page.unticked.get(name) ?? new Set());
    name = renamed ?? fallback ?? "";
  }
  page.isLoading = true;
  draw();
  try {
    const grid = await post("grid", { view, name, passed: pages.flat(), isSmall: innerWidth < 960 });
    const state = await get("state", { shown: ids(grid.tiles) });
    if (opening !== latestOpening) return;
    if (!grid.tiles.length && pages.length) return await open(view, name, pages.slice(0, -1));
    earlierScreens.splice(0, earlierScreens.push(page.screen) - MOST_EARLIER_SCREENS);
    page.screen = newScreen(view, name, grid, pages);
    page.isZoomed = false;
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
  const { view, name, pages } = page.screen;
  const { checksDue } = page.server;
  if (view === "check") return afterChecks && !checksDue ? afterChecks() : open("check");
  const isOffersTurn = view === "offers" || (view === "start" && nextOffer(""));
  const goOn = () => (isOffersTurn ? openNextOffer(name) : open(view, name, pages));
  if (!checksDue) return goOn();
  afterChecks = goOn;
  return open("check");
}

/** Save an action, and return the server's answer, or null if it was not saved. */
export async function save(action) {
  let answer = null;
  page.unsaved += 1;
  draw();
  if (takingBack && action.do !== "undo") await takingBack;
  try {
    answer = await post("action", { ...action, shown: ids(page.screen.tiles) });
    page.refusal = "";
    takeState(answer);
  } catch (error) {
    if (error instanceof GoneError) page.isGone = true;
    else page.refusal = error.message;
    page.isZoomed = false; // it would hide the reason
  }
  page.unsaved -= 1;
  draw();
  return answer;
}

/** Save an action on some tiles. The cursor moves on at once, so that keys may come faster than answers. */
async function saveTiles(action, tiles, { labelsOf = () => null, stays = false } = {}) {
  if (page.isLoading || isBlocked() || !tiles.length) return;
  const { screen } = page;
  const seen = tiles.map((tile) => [tile.id, tile.pending ? tile.pending.labels : tile.labels]);
  const pendings = tiles.map((tile) => (tile.pending = { labels: labelsOf(tile) }));
  screen.isTouched = true;
  if (!stays && (screen.view !== "offers" || page.isZoomed)) {
    for (const tile of tiles) screen.selected.delete(tile.id);
    const order = screen.tiles.map((_, step) => (Math.max(0, screen.cursor) + step) % screen.tiles.length);
    screen.cursor = order.find((position) => isOpen(screen.tiles[position])) ?? -1;
  }
  const answer = await save({ ...action, seen });
  tiles.forEach((tile, position) => {
    if (tile.pending === pendings[position]) tile.pending = null;
    if (answer) page.drafts.delete(tile.id);
    if (answer && (!stays || action.do === "clear")) tile.isDone = !stays;
  });
  if (!answer && screen.view !== "offers") screen.cursor = screen.tiles.indexOf(tiles[0]);
  draw();
  const isFinished = answer && !stays && screen === page.screen && !page.unsaved && !screen.tiles.some(isOpen);
  if (isFinished && screen.view !== "labelled" && !page.isLoading) await moveOn();
  return answer;
}

function saveLabels(tiles, labelsOf, stays = false) {
  const labels = tiles.map((tile) => [tile.id, labelsOf(tile)]);
  return saveTiles({ do: "label", labels }, tiles, { labelsOf, stays });
}

/** Do what takes the labels of some images away. For more than one, ask first. */
function replacing(tiles, verb, act) {
  const count = tiles.filter((tile) => tile.labels !== null).length;
  return count > 1 ? ask({ title: `${verb} the labels of ${count} images?`, yes: verb }, act) : act();
}

/** Give some images a class, or switch one of their tags. Tags of an unlabelled image wait for Enter. */
export function give(name, chosen = targets()) {
  const tiles = chosen.filter((tile) => !tile.error);
  if (!tiles.length) return toast("Click an image first.");
  if (!page.server.isTags) return replacing(tiles, "Replace", () => saveLabels(tiles, () => [name]));
  const isOn = tiles.every((tile) => shownLabels(tile)?.includes(name));
  const switched = (tile) => [...(shownLabels(tile) ?? []).filter((other) => other !== name), ...(isOn ? [] : [name])];
  const isConfirmed = (tile) => tile.labels !== null || tile.pending;
  for (const tile of tiles.filter((each) => !isConfirmed(each))) page.drafts.set(tile.id, switched(tile));
  page.screen.isTouched = true;
  draw();
  return saveLabels(tiles.filter(isConfirmed), switched, true);
}

/** Give a class by its name, which may be new. */
export async function giveNamed(name, tiles) {
  const answer = await save({ do: "add", name });
  if (answer) await give(answer.result, tiles);
}

export async function confirm() {
  const { view, name, tiles } = page.screen;
  const chosen = confirmable();
  const labelsOf = (tile) => (view === "offers" && !page.server.isTags ? [name] : (shownLabels(tile) ?? []));
  const labels = chosen.map((tile) => [tile.id, labelsOf(tile)]);
  if (view === "mistakes") return saveTiles({ do: "keep", images: ids(chosen) }, chosen, { labelsOf });
  if (view === "offers") {
    const unticked = page.isZoomed ? [] : tiles.filter((tile) => isOpen(tile) && marks().has(tile.id));
    return saveTiles({ do: "accept", name, labels, images: ids(unticked) }, [...chosen, ...unticked]);
  }
  if (chosen.every((tile) => tile.guess)) return saveTiles({ do: "accept", labels }, chosen, { labelsOf });
  return saveLabels(chosen, labelsOf);
}

export function skip() {
  const tiles = targets().filter((tile) => tile.labels === null);
  return saveTiles({ do: "skip", images: ids(tiles) }, tiles);
}

/** Take away the targets' labels, or their skips. */
export function clear() {
  const tiles = targets().filter((tile) => tile.labels !== null || tile.skipped);
  return replacing(tiles, "Remove", () => saveTiles({ do: "clear", images: ids(tiles) }, tiles, { stays: true }));
}

/** Rename a class or, without a new name, remove it. If the name is taken, offer to merge the two. */
export async function changeClass(name, newName) {
  const other = (await save(newName === null ? { do: "remove", name } : { do: "rename", name, newName }))?.result;
  if (!other) return;
  const hint = `Every image of “${name}” will be labelled “${other}”.`;
  ask({ title: `Merge “${name}” into “${other}”?`, hint, yes: "Merge" }, () => save({ do: "merge", name, newName: other }));
}

export async function undo() {
  const answer = await save({ do: "undo" });
  if (!answer) return;
  const isUndone = (tile) => answer.result.includes(tile.id);
  const screen = [...earlierScreens, page.screen].findLast((each) => each.tiles.some(isUndone));
  if (!screen) return refill();
  latestOpening += 1;
  Object.assign(page, { screen, isLoading: false });
  screen.cursor = screen.tiles.findIndex(isUndone);
  for (const tile of screen.tiles) tile.isDone &&= !isUndone(tile) && !marks().has(tile.id);
  await refresh();
}

/** Undo the actions that these answers belong to, once they have arrived, and return whether there were any. */
export function takeBack(answers) {
  const undoing = Promise.all([takingBack, ...answers]).then(async ([, ...arrived]) => {
    const steps = arrived.filter((each) => each?.isStep);
    for (const _ of steps) await undo();
    if (takingBack === undoing) takingBack = null;
    return steps.length > 0;
  });
  return (takingBack = undoing);
}
