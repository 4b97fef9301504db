// The canvas: zooming, panning, and passing the pointer to a tool in the image's own pixels.
import { $, toast } from "./dom.js";
import { canDraw, page } from "./state.js";

const MOST_SCALE = 40; // screen pixels for one of the image's
const MARGIN = 10;
const canvas = $("canvas");
const pointers = new Map();
const view = { zoom: 1, x: 0.5, y: 0.5 }; // x and y are the shares of the image that lie in the middle
let tool, gesture, hover, shown, frame;

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const fitting = () => Math.max(1e-3, Math.min(...[canvas.clientWidth, canvas.clientHeight].map((side, axis) => (side - 2 * MARGIN) / shown.size[axis])));
export const scale = () => view.zoom * fitting();
const origin = () => [canvas.clientWidth / 2 - view.x * shown.size[0] * scale(), canvas.clientHeight / 2 - view.y * shown.size[1] * scale()];
const inImage = (place) => origin().map((start, axis) => (place[axis] - start) / scale());
const placeOf = (event) => [event.clientX - canvas.getBoundingClientRect().left, event.clientY - canvas.getBoundingClientRect().top];

/** Zoom by a factor, and put the point of the image that was at one place of the screen at another. */
export function zoom(factor, from = [canvas.clientWidth / 2, canvas.clientHeight / 2], to = from) {
  if (!shown?.picture) return;
  const point = inImage(from);
  view.zoom = clamp(view.zoom * factor, 1, Math.max(1, MOST_SCALE / fitting()));
  [view.x, view.y] = [canvas.clientWidth, canvas.clientHeight].map((side, axis) =>
    view.zoom === 1 ? 0.5 : clamp((point[axis] - (to[axis] - side / 2) / scale()) / shown.size[axis], 0, 1));
  redraw();
}

/** Drop what is being drawn, and return whether there was anything. */
export function letGo() {
  const had = Boolean(gesture);
  gesture = null;
  return had;
}

export const isDrawing = () => Boolean(gesture);

export function redraw() {
  if (page.image !== shown) {
    if (letGo()) toast("The image has changed, so that was not saved.");
    if (page.image.position !== shown?.position) Object.assign(view, { zoom: 1, x: 0.5, y: 0.5 });
    shown = page.image;
  }
  frame ??= requestAnimationFrame(paint);
}

function paint() {
  frame = null;
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
  if (!shown?.picture) return;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(...origin());
  pen.scale(scale(), scale());
  pen.imageSmoothingEnabled = scale() < 4;
  pen.drawImage(shown.picture, 0, 0, ...shown.size);
  if (!page.isHidden) tool.paint(pen, gesture, hover);
}

canvas.onpointerdown = (event) => {
  if (!shown?.picture) return;
  canvas.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, placeOf(event));
  letGo(); // a second finger means zooming
  if (pointers.size > 1 || event.shiftKey || event.button === 1 || !canDraw()) return redraw();
  if (page.isHidden) page.isHidden = false;
  else gesture = tool.press(inImage(placeOf(event)), event);
  if (!gesture) pointers.delete(event.pointerId);
  page.render();
};

canvas.onpointermove = (event) => {
  if (!shown?.picture) return;
  const [before, place] = [pointers.get(event.pointerId), placeOf(event)];
  hover = event.pointerType === "touch" ? null : inImage(place);
  if (before) pointers.set(event.pointerId, place);
  if (gesture && before) gesture.move(inImage(place));
  else if (before) {
    const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
    const apart = (one) => (other ? Math.hypot(one[0] - other[0], one[1] - other[1]) || 1 : 1);
    const middle = (one) => one.map((value, axis) => (value + (other ?? one)[axis]) / 2);
    zoom(apart(place) / apart(before), middle(before), middle(place));
  }
  redraw();
};

canvas.onpointerup = canvas.onpointercancel = (event) => {
  const ended = gesture;
  pointers.delete(event.pointerId);
  if (letGo() && event.type === "pointerup" && canDraw()) ended.end();
  page.render();
};

canvas.onpointerleave = () => ((hover = null), redraw());
canvas.oncontextmenu = (event) => event.preventDefault();
// Despite `touch-action: none`, Chromium takes a quick stroke for a fling, and swallows the next tap to stop it.
canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(Math.exp(-clamp(event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 6 : 1), -150, 150) / 500), placeOf(event));
}, { passive: false });

export function useTool(chosen) {
  tool = chosen;
  new ResizeObserver(redraw).observe(canvas);
}
