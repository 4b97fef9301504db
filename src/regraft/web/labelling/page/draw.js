// Shows the state.

import { $, counted, element, fill, hue, number, percent, write } from "./dom.js";
import { VIEWS, columns, confirmable, currentTile, isBlocked, isOpen, marks, page, shownLabels, tabs, targets } from "./state.js";

const ENOUGH_CHECKS = 30;

function coloured(node, name) {
  const position = Math.max(0, page.server.classes.findIndex((each) => each.name === name));
  node.style.setProperty("--hue", hue(position));
  return node;
}

/** Ask for a yes, or with a `value` for a name. `then` gets the name, or null for "Remove class". */
export function ask({ title, hint = "", yes = "Save", value, isRemovable = false }, then) {
  write("#asking h2", title);
  write("#asking p", hint);
  write("#asking-yes", yes);
  $("#asking-remove").hidden = !isRemovable;
  Object.assign($("#asking input"), { value: value ?? "", hidden: value === undefined });
  page.onAnswer = then;
  $("#asking").showModal();
  if (value === undefined) $("#asking-cancel").focus(); // so that a second Enter agrees to nothing
  else $("#asking input").select();
}

/** Note since when the same images have been in full view. Every key and click that saves asks for that. */
export function watchSight() {
  const images = [...document.querySelectorAll(page.isZoomed ? "#zoomed img" : "#grid img")];
  const { top, bottom } = $("#grid").getBoundingClientRect();
  const isCovered = page.isLoading || isBlocked() || $("#asking").open || $("#keys").open || document.hidden;
  const isInWindow = page.isZoomed || (top > -20 && bottom < innerHeight + 20);
  const isShown = !isCovered && isInWindow && images.every((image) => image.complete && image.naturalWidth);
  const sight = isShown ? `${page.screen.view} ${page.screen.name} ${images.map((image) => image.src)}` : "";
  if (sight !== page.sight) Object.assign(page, { sight, shownAt: performance.now() });
}

export function draw() {
  drawStatus();
  if (!page.server) return;
  drawClasses();
  drawAccuracy();
  drawHeading();
  drawGrid();
  drawZoom();
  drawFooter();
  watchSight();
}

function drawStatus() {
  const { server, isGone, unsaved, refusal } = page;
  const gone = "regraft label has stopped, so nothing more can be saved. Start it again, and open the new address.";
  const question = !isGone && server?.question;
  const trouble = isGone ? gone : question?.text || server?.problem || (refusal && `Not saved. ${refusal}`);
  const message = trouble || server?.failure || "";
  write("#banner span", message);
  $("#banner").hidden = !message;
  for (const [id, words] of Object.entries({ restore: question?.restore, agree: question?.accept })) {
    write(`#${id}`, words ?? "");
    $(`#${id}`).hidden = !words;
  }
  document.body.classList.toggle("blocked", isBlocked());
  if (isBlocked()) for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
  $("#saving").className = trouble ? "failed" : unsaved ? "busy" : "saved";
  if (isGone) write("#saving", "Not connected");
  if (!server || isGone) return;
  const saved = server.counts.labelled ? `Saved in ${server.table}` : `Saves to ${server.table}`;
  write("#saving", trouble ? "Not saved" : unsaved ? "Saving…" : saved);
  document.title = `${server.folder} – regraft label`;
  write("#folder", server.folder);
  write("#command", server.command);
  $("#undo").disabled = !server.canUndo;
  $("#search").hidden = !server.hasWords;
  const read = Math.min(server.read, server.wordsRead ?? Infinity);
  $("#reading").hidden = read === server.toRead || Boolean(server.failure);
  if (read) $("#reading progress").value = read / server.toRead;
  else $("#reading progress").removeAttribute("value");
  const loading = `Loading the model${server.read ? " for words" : ""}. You can start.`;
  write("#reading span", read ? `Looking at image ${number(read)} of ${number(server.toRead)}` : loading);
}

function drawClasses() {
  const { classes, counts, isTags } = page.server;
  write("#progress b", number(counts.labelled));
  write("#progress span", `of ${number(counts.images)} labelled`);
  write("#classes h2", isTags ? "Tags" : "Classes");
  $("#new-class").placeholder = isTags ? "Add a tag…" : "Add a class…";
  $("#classes").classList.toggle("none", !classes.length);
  const total = classes.reduce((sum, each) => sum + each.count, 0) || 1;
  fill($("#shares"), [classes, counts], () =>
    classes.map(({ name, count }) => {
      const share = coloured(element("i"), name);
      share.style.width = `${(100 * count * counts.labelled) / total / counts.images}%`;
      return share;
    }),
  );
  fill($("#classes ul"), classes, () => classes.map(classRow));
  fill($("#names"), classes.map(({ name }) => name), () => classes.map(({ name }) => element("option", { value: name })));
}

function classRow({ name, count, offers }, position) {
  const button = (command, title, ...children) =>
    element("button", { className: command, title, ariaLabel: title, dataset: { command, name } }, ...children);
  const key = element("kbd", {}, position < 10 ? String((position + 1) % 10) : "·");
  const text = [element("span", {}, name), element("small", {}, number(count))];
  const offer = button("offer", `See ${counted(offers, "offer")} for ${name}`, `+${number(offers)}`);
  offer.disabled = !offers;
  const rename = button("rename", `Rename or merge ${name}`, "···");
  return coloured(element("li", {}, button("give", `Label as ${name}`, key, ...text), offer, rename), name);
}

function drawAccuracy() {
  const { accuracy, noFigure, isTags } = page.server;
  write("#accuracy h2", isTags ? "Tags right" : "Accuracy");
  $("#measured").hidden = !accuracy;
  if (!accuracy) return write("#advice", noFigure || "Now and then you are asked about a random image. The accuracy on those appears here.");
  const { value, low, high, images, commonest_share: commonest } = accuracy;
  write("#measured b", percent(value));
  write("#measured span", `likely ${percent(low)} to ${percent(high)}`);
  for (const [name, share] of Object.entries({ value, low, high })) $("#interval").style.setProperty(`--${name}`, share);
  let advice = "Stop once the low end is good enough.";
  if (!isTags && commonest >= low) advice = `Always giving the commonest class would get ${percent(commonest)}.`;
  if (images < ENOUGH_CHECKS) advice = "Answer more to narrow the range.";
  write("#advice", `On ${counted(images, "random image")}. ${advice}`);
}

function drawHeading() {
  const { view, name, start, total, tiles, informed, isByName, searched } = page.screen;
  const { classes, counts, hasFeatures, isTags } = page.server;
  const badges = { mistakes: counts.mistakes, skipped: counts.skipped, unreadable: counts.unreadable };
  fill($("nav"), [tabs(), view, badges], () =>
    tabs().map((each) =>
      element(
        "button",
        { ariaCurrent: each === view ? "page" : null, dataset: { command: "view", name: each } },
        VIEWS[each].tab,
        badges[each] && element("small", {}, number(badges[each])),
      ),
    ),
  );
  const question = isTags ? `Likely to have the tag “${name}”` : `Are these all “${name}”?`;
  write("h1", view === "search" ? `Most like “${name}”` : (VIEWS[view].title ?? (tiles.length ? question : "Offers")));
  let { hint } = VIEWS[view];
  if (isByName) hint = `Guessed from the name, so look closely. ${hint}`;
  if (isTags && view === "offers") hint = "Accepting confirms every tag shown. Correct or untick an image first.";
  if (isTags && view === "start") hint = "Switch on each tag of an image, and confirm it. The model soon proposes tags itself.";
  if (!classes.length) hint = `Type the name of your first ${isTags ? "tag" : "class"}, and press Enter.`;
  else if (document.activeElement === $("#new-class")) hint = "Type a name and press Enter. When all are there, press Esc and label.";
  write("#heading p", hint);
  const hasBetter = view === "search" ? page.server.searched > searched : view === "start" && !informed && hasFeatures;
  $("#better").hidden = !hasBetter || page.isLoading;
  $("#to-offers").hidden = view !== "start" || !$("#better").hidden || !classes.some((each) => each.offers);

  $("#filter").hidden = !["offers", "labelled"].includes(view) || !classes.length;
  const choices = classes.map((each) => each.name);
  if (view === "labelled") choices.unshift("");
  fill($("#filter"), [choices, name], () =>
    choices.map((value) => element("option", { value, selected: value === name }, value || "All")),
  );
  $("#pager").hidden = total <= tiles.length || view === "check";
  write("#pager span", `${number(start + 1)}–${number(start + tiles.length)} of ${number(total)}`);
  $("#earlier").disabled = !start;
  $("#later").disabled = start + tiles.length >= total;
}

function drawGrid() {
  const { screen, server } = page;
  const grid = $("#grid");
  const count = screen.view === "offers" || screen.view === "check" ? screen.tiles.length : screen.size;
  grid.style.setProperty("--columns", columns());
  grid.style.setProperty("--rows", Math.max(screen.view === "check" ? 1 : 2, Math.ceil(count / columns())));
  grid.ariaBusy = page.isLoading;
  Object.assign(grid.dataset, { view: screen.view, tags: server.isTags });
  const message = screen.tiles.length || page.isLoading ? "" : emptyMessage();
  fill(grid, [screen.tiles.map((tile) => [tile.id, tile.error]), screen.view, message], () =>
    screen.tiles.length ? screen.tiles.map(tileNode) : [element("p", { className: "empty" }, message)],
  );
  screen.tiles.forEach((tile, position) => drawTile(grid.children[position], tile));
  grid.setAttribute("aria-activedescendant", `tile-${screen.tiles.indexOf(currentTile())}`);
}

function drawZoom() {
  const tile = currentTile();
  page.isZoomed &&= Boolean(tile) && !tile.error && !isBlocked();
  if (!page.isZoomed) return $("#zoomed").close();
  if (!$("#zoomed").open) {
    $("#zoomed").classList.remove("magnified");
    $("#zoomed").showModal();
    $("#zoomed").focus();
  }
  const source = `image/large/${tile.id}`;
  if ($("#zoomed img").getAttribute("src") !== source) $("#zoomed img").src = source;
  const tick = page.screen.view === "offers" && isOpen(tile) && (marks().has(tile.id) ? "Unticked: " : `${page.screen.name}? `);
  fill($("#zoomed span"), [tile, tick, shownLabels(tile)], () => [tick, ...chips(tile), tile.name]);
}

function emptyMessage() {
  const { hasModel, hasFeatures, isTags, failure, counts } = page.server;
  const { view } = page.screen;
  if (view === "start" && counts.check) return "Only random images are left. Answer them under Random.";
  if (view === "search" && (page.server.search !== page.screen.name || page.server.wordsRead !== null)) {
    if (!page.server.hasWords) return "To search, start again with --words.";
    return failure || page.server.wordsFailure || "The model for words is loading. The images will appear here.";
  }
  if (!VIEWS[view].needsModel || hasModel) return VIEWS[view].empty;
  if (failure) return "This view needs the model.";
  if (!hasFeatures) return "The model is still looking at the images. Meanwhile, label a few under Start here.";
  return isTags ? "Confirm the tags of two images first." : "Label an image of each of two classes first.";
}

function tileNode(tile, position) {
  const source = `image/${page.screen.view === "check" ? "large" : "small"}/${tile.id}`;
  const picture = tile.error
    ? element("p", {}, element("b", {}, tile.name), `Cannot be read: ${tile.error}`)
    : element("img", { src: source, alt: tile.name, draggable: false });
  const properties = { id: `tile-${position}`, className: "tile", role: "option", title: tile.name, dataset: { position } };
  return element("div", properties, picture, element("i", { className: "tick" }), element("div", { className: "chips" }));
}

function drawTile(node, tile) {
  const { view } = page.screen;
  const [isOffer, isMarked] = [view === "offers", marks().has(tile.id)];
  node.ariaSelected = isOffer ? isOpen(tile) && !isMarked : isMarked;
  node.classList.toggle("cursor", tile === currentTile());
  node.classList.toggle("pending", Boolean(tile.pending));
  node.classList.toggle("faded", tile.labels === null && (isOffer ? isMarked : tile.skipped && view !== "skipped"));
  fill(node.querySelector(".chips"), [tile, shownLabels(tile), page.server.classes.map(({ name }) => name)], () => chips(tile));
}

function chips(tile) {
  const { view } = page.screen;
  const { isTags } = page.server;
  const chip = (name, kind, text = name) => coloured(element("span", { className: `chip ${kind}` }, text), name);
  const labels = shownLabels(tile);
  if (tile.labels !== null && !tile.pending) {
    const doubts = view === "mistakes" && tile.isSuspect && !tile.isDone ? (tile.guess ?? []) : labels;
    return [
      ...labels.map((name) => chip(name, "given", isTags && !doubts.includes(name) ? `${name}?` : name)),
      ...doubts.filter((name) => !labels.includes(name)).map((name) => chip(name, "guess", `${name}?`)),
      ...(labels.length ? [] : [chip("", "plain", "no tags")]),
    ];
  }
  if (tile.skipped && !page.drafts.has(tile.id)) return [chip("", "plain", "skipped")];
  if (view === "offers" && !isTags && !tile.pending?.labels) return [];
  return (labels ?? []).map((name) => chip(name, "guess", tile.pending || isTags ? name : `${name}?`));
}

function drawFooter() {
  const { view, tiles, selected } = page.screen;
  const chosen = confirmable();
  const tile = currentTile();
  write("#current", selected.size ? `${counted(targets().length, "image")} selected` : (tile?.name ?? ""));
  for (const id of ["label-as", "zoom", "similar", "skip"]) $(`#${id}`).disabled = !targets().length;
  const isLabelled = targets().some((each) => each.labels !== null);
  $("#clear").hidden = !isLabelled && !targets().some((each) => each.skipped);
  $("#skip").hidden = !$("#clear").hidden;
  write("#clear span", isLabelled ? "Unlabel" : "Unskip");
  let text = chosen.length > 1 ? `Confirm ${chosen.length}` : "Confirm";
  if (page.server.isTags && chosen.length === 1 && !shownLabels(chosen[0])?.length) text = "Confirm: no tags";
  if (view === "mistakes") text = "Keep my label";
  if (view === "offers") text = chosen.length || !tiles.length ? `Accept ${chosen.length}` : "None of these";
  write("#confirm span", text);
  $("#confirm").disabled = view === "offers" ? !tiles.some(isOpen) : !chosen.length;
}
