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
    hint: "Those with a second answer are probably wrong. The model merely disagrees with the rest.",
    empty: "No label looks wrong. Classes of under five images, and the random images, are not judged.",
    needsModel: true,
  },
  skipped: { tab: "Skipped", title: "Skipped images", hint: "Label one, or take its skip back.", empty: "Nothing is skipped." },
  unreadable: {
    tab: "Unreadable",
    title: "Files that cannot be read",
    hint: "They are left out. Repair or replace them, and start again.",
    empty: "Every file can be read.",
  },
  search: {
    tab: "Search",
    hint: "The likeliest come first, and may all be wrong. Select several to label them at once.",
    empty: "No unlabelled image is left to search.",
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
  isZoomed: false,
  sight: "", // stands for the images that are in full view, if any are
  shownAt: 0, // since when
  onAnswer: null, // what the open question leads to
  drafts: new Map(), // by image, the tags that were switched and not yet confirmed
  unticked: new Map(), // by class, the images that were unticked in its offers
};

/** Return a grid as it is first shown. Its images stay where they are until the person moves on. */
export function newScreen(view, name, grid, pages = []) {
  return {
    ...grid,
    view,
    name,
    tiles: view === "check" ? grid.tiles.slice(0, 1) : grid.tiles,
    pages, // the images of each earlier screen of this view
    cursor: view === "offers" ? -1 : 0, // the framed tile, if there is one
    pointed: undefined, // in an offer, the tile under the pointer, which has the frame for as long
    selected: new Set(),
    isTouched: false,
  };
}

export function currentTile() {
  const { tiles, pointed, cursor } = page.screen;
  return tiles[pointed ?? cursor];
}

/** Return the images that are selected or, in an offer, unticked. The latter are remembered from screen to screen. */
export function marks() {
  const { view, name, selected } = page.screen;
  if (view !== "offers") return selected;
  if (!page.unticked.has(name)) page.unticked.set(name, new Set());
  return page.unticked.get(name);
}

/** Return whether nothing can be saved until the person has dealt with the banner. */
export function isBlocked() {
  return page.isGone || Boolean(page.server?.question || page.server?.problem);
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
  return tile.pending?.labels ?? tile.labels ?? page.drafts.get(tile.id) ?? tile.guess;
}

/** Return the tiles that a key acts on: the selected ones if they are in sight, or else the framed one. */
export function targets() {
  const { view, tiles, selected } = page.screen;
  const chosen = view === "offers" || page.isZoomed ? [] : tiles.filter((tile) => selected.has(tile.id));
  return chosen.length ? chosen : [currentTile()].filter(Boolean);
}

/** Return the tiles that Enter would confirm as they are shown. */
export function confirmable() {
  const { view, tiles } = page.screen;
  if (view === "offers") return (page.isZoomed ? targets() : tiles).filter((tile) => isOpen(tile) && !marks().has(tile.id));
  if (view === "labelled") return [];
  return targets().filter((tile) => isOpen(tile) && (page.server.isTags || shownLabels(tile)?.length));
}

/** Return the views that have a tab now. */
export function tabs() {
  const isRare = (view) => ["skipped", "unreadable", "search", "similar"].includes(view);
  return Object.keys(VIEWS).filter((view) => !isRare(view) || page.server.counts[view] || view === page.screen.view);
}

export function columns() {
  const { view, tiles, size } = page.screen;
  if (view === "check") return 1;
  const count = view === "offers" ? tiles.length : size;
  if (innerWidth < 560) return count > 6 ? 3 : 2;
  return count > 20 ? 6 : count > 12 ? 5 : count > 6 ? 4 : 3;
}
