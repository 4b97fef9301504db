// The tool for boxes. A box is [x, y, width, height], and each edit sends all the boxes that are on screen.
import { $, counted, toast, write } from "./dom.js";
import { scale } from "./stage.js";
import { canDraw, colourOf, open, page, save } from "./state.js";

const SAME_IOU = 0.4; // from which a drawn box stands in for a proposal
const LEAST_DRAG = { mouse: 4, other: 9 }; // screen pixels
const REACH = { mouse: 7, other: 16 }; // of an edge

const current = () => page.image.unsaved.at(-1) ?? page.image.drawing;
const area = (box) => box[2] * box[3];
const holds = ([x, y, width, height], [px, py], margin = 0) => px >= x - margin && px <= x + width + margin && py >= y - margin && py <= y + height + margin;

function overlap(first, second) {
  const [across, down] = [0, 1].map((axis) =>
    Math.max(0, Math.min(first[axis] + first[axis + 2], second[axis] + second[axis + 2]) - Math.max(first[axis], second[axis])));
  return (across * down) / (area(first) + area(second) - across * down);
}

/** Return the proposals that are on screen, and not yet in the file. */
function offered() {
  const { boxes, isFinished, hasProposals } = current();
  const isNew = (proposal) => boxes.every((own) => overlap(own.box, proposal.box) < SAME_IOU);
  return isFinished || hasProposals ? [] : (page.image.offer?.boxes ?? []).filter(isNew);
}

function shown() {
  const saved = current().boxes.map((own, from) => ({ ...own, from }));
  return [...saved, ...offered().map((own) => ({ ...own, from: null, isProposed: true }))];
}

function change(boxes, { isFinished = current().isFinished, ...options } = {}) {
  const hasProposals = current().hasProposals || Boolean(page.image.offer?.boxes.length);
  save({ boxes, isFinished, hasProposals }, options);
}

function update(index, changes) {
  change(shown().map((own, place) => (place === index ? { ...own, ...changes, isProposed: false } : own)));
}

function remove(isGone) {
  page.image.selected = -1;
  if (shown().some(isGone)) change(shown().filter((own, index) => !isGone(own, index)));
}

function between(first, second) {
  const [[left, right], [top, bottom]] = page.image.size.map((side, axis) =>
    [first[axis], second[axis]].map((value) => Math.round(10 * Math.min(side, Math.max(0, value))) / 10).sort((a, b) => a - b));
  return [left, top, right - left, bottom - top];
}

/** Return the position of the box at a point: the smallest, as a large one can be reached elsewhere. */
function indexAt(point, margin) {
  const hits = shown().map((own, index) => ({ ...own, index })).filter((own) => holds(own.box, point, margin));
  return hits.sort((first, second) => area(first.box) - area(second.box))[0]?.index ?? -1;
}

/** Return the function from the pointer to the selected box, whose edges near `start` move, or else all of it. */
function dragging([x, y, width, height], start, reach) {
  const ends = [[x, x + width], [y, y + height]];
  const grips = ends.map(([low, high], axis) => [start[axis] - low, high - start[axis]].findIndex((inside) => inside < Math.min(reach, (high - low) / 3)));
  return (point) => {
    const moved = ends.map(([low, high], axis) => {
      const shift = point[axis] - start[axis];
      if (grips.some((grip) => grip >= 0)) return [low + shift * (grips[axis] === 0), high + shift * (grips[axis] === 1)];
      return [low, high].map((end) => end + Math.min(page.image.size[axis] - high, Math.max(-low, shift)));
    });
    return between([moved[0][0], moved[1][0]], [moved[0][1], moved[1][1]]);
  };
}

function add(box) {
  const rivals = shown().map((own) => (own.isProposed ? overlap(own.box, box) : 0));
  const replaced = rivals.indexOf(Math.max(SAME_IOU, ...rivals));
  page.image.selected = -1;
  change([...shown().filter((_, index) => index !== replaced), { label: page.chosen, box, from: null, isProposed: false }]);
}

export function press(start, event) {
  const kind = event.pointerType === "mouse" ? "mouse" : "other";
  const [reach, least] = [REACH[kind] / scale(), LEAST_DRAG[kind] / scale()];
  const hit = [indexAt(start, 0), indexAt(start, reach)].find((index) => index >= 0) ?? -1;
  if (event.button === 2) return remove((_, index) => index === hit);
  const selected = shown()[page.image.selected];
  const index = selected && !selected.hasOutline && holds(selected.box, start, reach) ? page.image.selected : -1;
  const boxAt = index < 0 ? (point) => between(start, point) : dragging(selected.box, start, reach);
  return {
    index,
    box: null,
    move(point) {
      if (this.box || Math.hypot(point[0] - start[0], point[1] - start[1]) > least) this.box = boxAt(point);
    },
    end() {
      if (!this.box) page.image.selected = hit === page.image.selected ? -1 : hit;
      else if (Math.min(this.box[2], this.box[3]) < 1) toast("That box is less than a pixel wide, so it was not saved.");
      else if (index >= 0) update(index, { box: this.box });
      else if (page.chosen === null) toast("Add a class first.");
      else add(this.box);
    },
  };
}

export function paint(pen, gesture) {
  const unit = 1 / scale();
  const boxes = shown().map((own, index) => (gesture?.box && index === gesture.index ? { ...own, box: gesture.box } : own));
  if (gesture?.box && gesture.index < 0) boxes.push({ label: page.chosen ?? "", box: gesture.box });
  pen.font = `600 ${11 * unit}px sans-serif`;
  boxes.forEach(({ label, box, isProposed, hasOutline }, index) => {
    const [[x, y, width, height], colour, isSelected] = [box, colourOf(label), index === page.image.selected];
    pen.setLineDash(isProposed ? [7 * unit, 5 * unit] : []);
    for (const [strokeStyle, thickness] of [["rgb(0 0 0 / 0.55)", 3.5], [colour, 2]]) {
      Object.assign(pen, { strokeStyle, lineWidth: (thickness + isSelected) * unit }).strokeRect(...box);
    }
    const textWidth = pen.measureText(label).width + 6 * unit;
    if (isSelected || textWidth < width) { // names would hide a crowd of small objects
      Object.assign(pen, { fillStyle: colour }).fillRect(x, Math.max(0, y - 15 * unit), textWidth, 15 * unit);
      Object.assign(pen, { fillStyle: "#000" }).fillText(label, x + 3 * unit, Math.max(0, y - 15 * unit) + 11.5 * unit);
    }
    for (const corner of isSelected && !hasOutline ? [0, 1, 2, 3] : []) {
      const square = [x + width * (corner % 2) - 4 * unit, y + height * (corner >> 1) - 4 * unit, 8 * unit, 8 * unit];
      pen.setLineDash([]);
      Object.assign(pen, { fillStyle: "#fff" }).fillRect(...square);
      Object.assign(pen, { strokeStyle: "#000", lineWidth: unit }).strokeRect(...square);
    }
  });
}

export const doneWord = "finished";
export const sight = () => offered().length > 0 && page.image.offer;
export const erase = () => { const { selected } = page.image; remove((_, index) => index === selected); };
export const clear = () => remove((own) => own.isProposed);
export const reopen = () => change(shown(), { isFinished: false });

export function choose(label) {
  const selected = canDraw() && !page.isHidden && shown()[page.image.selected];
  if (selected && selected.label !== label) update(page.image.selected, { label });
}

export function step(direction) {
  const count = shown().length;
  page.image.selected = count ? (Math.max(page.image.selected, direction < 0 ? 0 : -1) + direction + count) % count : -1;
}

export function confirm() {
  page.image.selected = -1;
  if (!current().isFinished) change(shown().map((own) => ({ ...own, isProposed: false })), { isFinished: true, goesOn: true });
  else if (page.server.next !== null) open(page.server.next);
}

/** Set the buttons, and return the advice. */
export function render() {
  const { server, image } = page;
  const [{ isFinished }, boxes] = [current(), shown()];
  const proposed = boxes.filter((own) => own.isProposed).length;
  $("#delete").disabled = !boxes[image.selected];
  $("#reopen").hidden = !isFinished;
  $("#clear").hidden = !proposed;
  $("#confirm").disabled = isFinished && server.next === null;
  write("#clear", "Drop proposals");
  write("#confirm span", isFinished ? "Next unfinished" : `Finish with ${boxes.length} ${boxes.length === 1 ? "box" : "boxes"}`);
  if (boxes[image.selected]?.hasOutline) return "This object has an outline, so it can be relabelled or deleted, but not moved.";
  if (boxes[image.selected]) return "Drag the box or its edges, choose another class for it, or delete it.";
  if (isFinished) return server.next === null ? "Every image is finished." : "This image is finished. You can still correct it.";
  if (proposed) return `${counted(proposed, "proposal")}, dashed. Delete the wrong ones, draw what is missing, and finish.`;
  if (image.isHeldOut) return "Drag a box around every object. Images in test and validation folders get no proposals.";
  const model = !server.done ? " The model then proposes boxes." : server.isLearning ? " The model is learning from the finished images…" : "";
  return `Drag a box around every object, and finish the image.${model}`;
}
