// The tool for strokes. The server paints them into the mask, and offers a fill for the pixels that are left.
import { $, toast, write } from "./dom.js";
import { scale } from "./stage.js";
import { colourOf, isSaving, open, page, save } from "./state.js";

let isErasing = false;

const radius = () => Math.max(0.5, 1.4 ** $("#brush").value / scale());
const isFresh = () => page.image.offer?.revision === page.image.revision && !isSaving();

export function press(start) {
  if (page.server.classes.length < 2) return toast("Add at least two classes first, such as your object and background.");
  const stroke = { label: isErasing ? null : page.chosen, radius: radius(), points: [start] };
  return { stroke, move: (point) => stroke.points.push(point), end: () => save(stroke) };
}

export function paint(pen, gesture, hover) {
  const { drawing, offer, size, unsaved } = page.image;
  Object.assign(pen, { imageSmoothingEnabled: false, lineCap: "round", lineJoin: "round" });
  if (offer && !drawing.isFinished) Object.assign(pen, { globalAlpha: 0.3 }).drawImage(offer.picture, 0, 0, ...size);
  Object.assign(pen, { globalAlpha: drawing.isFinished ? 0.45 : 0.7 }).drawImage(drawing.picture, 0, 0, ...size);
  for (const stroke of [...unsaved, gesture?.stroke].filter((each) => each?.points)) {
    Object.assign(pen, { strokeStyle: stroke.label === null ? "#fff" : colourOf(stroke.label), lineWidth: 2 * stroke.radius }).beginPath();
    for (const point of [stroke.points[0], ...stroke.points]) pen.lineTo(...point);
    pen.stroke();
  }
  for (const [strokeStyle, thickness] of hover ? [["#000", 3], ["#fff", 1.5]] : []) {
    Object.assign(pen, { strokeStyle, lineWidth: thickness / scale() }).beginPath();
    pen.arc(...hover, radius(), 0, 2 * Math.PI);
    pen.stroke();
  }
}

export const doneWord = "painted";
export const sight = () => page.image.offer?.layer;
export const erase = () => (isErasing = !isErasing);
export const choose = () => (isErasing = false);
export const clear = () => save({});
export const step = (direction) => $("#brush").stepUp(direction);

export function confirm() {
  const { drawing, offer } = page.image;
  if (drawing.isFinished && !isSaving()) page.server.next === null || open(page.server.next);
  else if (isFresh()) save({ layer: offer.layer, names: offer.names }, { goesOn: true });
}

/** Set the buttons, and return the advice. */
export function render() {
  const { server, image } = page;
  const { isFinished, isEmpty } = image.drawing;
  $("#eraser").ariaPressed = isErasing;
  $("#clear").disabled = isEmpty;
  $("#confirm").disabled = isFinished ? server.next === null : !isFresh();
  write("#clear", "Clear");
  write("#confirm span", isFinished ? "Next unpainted" : "Accept the fill");
  if (server.classes.length < 2) return "Add a second class, such as background: that is painted too.";
  if (isFinished) return "Every pixel has a class. You can paint over it, and what you erase is filled in again.";
  if (image.isHeldOut) return "Paint the classes. Images in test and validation folders are not filled in.";
  if (image.offer) return "Paint where the fill is wrong. Only your strokes are saved, unless you accept the fill.";
  return image.offerKey ? "Paint a stroke of each class, and the rest is filled in." : "Paint a stroke of each class. The model is looking at the image…";
}
