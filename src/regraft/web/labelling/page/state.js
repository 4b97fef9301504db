// What the page knows, and the questions that drawing and acting both ask of it.

export const VIEWS = {
  start: {
    tab: "Start here",
    title: "Images that stand for the rest",
    hint: "Label one or two of each kind. The model then offers you more.",
    empty: "Nothing is left to pick from.",
  },
  offers: {
    tab: "Offers",
    hint: "Point at a wrong one and press its class's number, or click to untick it. Accept the rest.",
    empty: "The model has nothing more to offer for this class.",
    needsModel: true,
  },
  unsure: {
    tab: "Least sure",
    title: "Where the model hesitates",
    hint: "Your answer teaches it most here.",
    empty: "No image is left to be unsure of.",
    needsModel: true,
  },
  unlike: {
    tab: "Unlike the rest",
    title: "Unlike anything you have labelled",
    hint: "A class that you have forgotten would turn up here.",
    empty: "Label a few images first. Those least like them appear here.",
  },
  check: {
    tab: "Random",
    title: "A random image, to measure the accuracy",
    hint: "The model never learns from these, and keeps its answer to itself.",
    empty: "You have answered all the random images.",
  },
  unlabelled: {
    tab: "Unlabelled",
    title: "All unlabelled images",
    hint: "In the order of their names. Select several to label them at once.",
    empty: "Every image is labelled or skipped.",
  },
  labelled: {
    tab: "Labelled",
    title: "What you have labelled",
    hint: "The newest come first. Give another label to correct one.",
    empty: "Nothing is labelled yet.",
  },
  mistakes: {
    tab: "Mistakes",
    title: "Labels that may be wrong",
    hint: "Your other labels point to another answer. Correct each, or keep it.",
    empty: "No label looks wrong.",
    needsModel: true,
  },
  skipped: { tab: "Skipped", title: "Skipped images", hint: "They are not in the table.", empty: "Nothing is skipped." },
  unreadable: {
    tab: "Unreadable",
    title: "Files that cannot be read",
    hint: "They are left out. Repair or replace them, and start again.",
    empty: "Every file can be read.",
  },
  similar: {
    tab: "Similar",
    title: "Similar images",
    hint: "The most alike come first. Select several to label them at once.",
    empty: "Nothing to compare: the model has not looked at this image yet, or no other is unlabelled.",
  },
};

export const page = {
  server: null, // its last summary
  screen: newScreen("start", "", { tiles: [], start: 0, size: 24, total: 0, informed: false }),
  isLoading: true,
  isGone: false,
  unsaved: 0, // actions on their way to the server
  refusal: "", // why the last action was not saved
};

/** Return a grid as it is first shown. Its images stay where they are until the person moves on. */
export function newScreen(view, name, grid) {
  return {
    ...grid,
    view,
    name,
    tiles: view === "check" ? grid.tiles.slice(0, 1) : grid.tiles,
    cursor: 0,
    clicked: undefined, // the position of the last click
    marked: new Set(), // the selected tiles; in an offer, the unticked ones
    isTouched: false,
  };
}

export function currentTile() {
  return page.screen.tiles[page.screen.cursor];
}

/** Return whether the tile still waits for the person. */
export function isOpen(tile) {
  const { view } = page.screen;
  if (tile.pending || tile.isDone || tile.error) return false;
  if (view === "mistakes" || view === "labelled") return true;
  return tile.labels === null && (!tile.skipped || view === "skipped");
}

/** Return the labels that a tile shows, whether or not they are confirmed. */
export function shownLabels(tile) {
  return tile.pending?.labels ?? tile.labels ?? tile.draft ?? tile.guess;
}

/** Return the tiles that a key acts on: the selected ones, or else the one under the cursor. */
export function targets() {
  const { view, tiles, marked } = page.screen;
  const selected = view === "offers" ? [] : tiles.filter((tile) => marked.has(tile));
  return selected.length ? selected : [currentTile()].filter(Boolean);
}

/** Return the tiles that Enter would confirm as they are shown. */
export function confirmable() {
  const { view, tiles, marked } = page.screen;
  if (view === "offers") return tiles.filter((tile) => isOpen(tile) && !marked.has(tile));
  if (view === "labelled") return [];
  return targets().filter((tile) => isOpen(tile) && (page.server.isTags || shownLabels(tile)?.length));
}

/** Return the views that have a tab now. */
export function tabs() {
  const isRare = (view) => ["skipped", "unreadable", "similar"].includes(view);
  return Object.keys(VIEWS).filter((view) => !isRare(view) || page.server.counts[view] || view === page.screen.view);
}

export function columns() {
  const { view, tiles, size } = page.screen;
  if (view === "check") return 1;
  const count = view === "offers" ? tiles.length : size;
  return count > 20 ? 6 : count > 12 ? 5 : count > 6 ? 4 : 3;
}
