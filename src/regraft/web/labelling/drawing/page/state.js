// What the page shows, and its talk with the server. An edit is drawn at once, and taken back if it cannot be saved.
import { toast } from "./dom.js";
import { GoneError, get, post } from "./server.js";

export const page = {
  server: null, // its latest state
  image: null, // the one on screen. It is a new object whenever something other than this tab's edits has changed it.
  chosen: null, // the class to draw with
  isGone: false,
  isLeaving: false, // for another image, so that nothing may be drawn on this one
  isHidden: false, // whether the drawing is
  render() {},
};
let turn = Promise.resolve();
let waiting = 0;
let isAsking = false;

export const isSaving = () => Boolean(page.image?.unsaved.length);
export const isBlocked = () => page.isGone || Boolean(page.server?.question);
export const canDraw = () => Boolean(page.image?.drawing) && !isBlocked() && !page.isLeaving;
export const colourOf = (name) => `rgb(${page.server.classes.find((each) => each.name === name)?.colour ?? "160,160,160"})`;

async function pictureAt(address) {
  const picture = Object.assign(new Image(), { src: address });
  await picture.decode();
  return picture;
}

const withPicture = async (drawing) => (drawing?.layer ? { ...drawing, picture: await pictureAt(drawing.layer) } : drawing);

function inTurn(work) {
  waiting += 1;
  turn = turn.then(work).catch((error) => {
    page.isGone = error instanceof GoneError;
    if (!page.isGone) toast(error.message);
  }).finally(() => {
    waiting -= 1;
    page.isLeaving &&= waiting > 0;
    page.render();
    askForOffer();
  });
  page.render();
  return turn;
}

async function show(state) {
  const [old, sent] = [page.image, state.image];
  if (old?.position !== sent.position || old.revision !== sent.revision) {
    const isSame = old?.position === sent.position && `${old.size}` === `${sent.size}`;
    const loading = sent.fault ? null : isSame && old.picture ? old.picture : pictureAt(`picture/${sent.position}`).catch(() => null);
    const [picture, drawing] = await Promise.all([loading, withPicture(sent.drawing)]);
    old?.unsaved.splice(0);
    page.image = { ...sent, picture, drawing: picture && drawing, unsaved: [], offer: null, offerKey: "", selected: -1 };
    if (!picture) Object.assign(page.image, { revision: sent.fault ? sent.revision : "", fault: sent.fault ?? "it could not be loaded" });
    history.replaceState(null, "", `#${sent.position + 1}`);
  }
  Object.assign(page, { server: state, isGone: false });
  if (!state.classes.some((each) => each.name === page.chosen)) page.chosen = state.classes[0]?.name ?? null;
}

export function open(position) {
  page.isLeaving = true;
  return inTurn(async () => show(await get("state", { image: position })));
}

export function poll() {
  const { image } = page;
  if (!waiting) inTurn(async () => show(await get("state", image ? { image: image.position, known: image.revision } : {})));
}

export function act(order, withResult = () => {}) {
  page.isLeaving ||= order.do === "undo";
  return inTurn(async () => {
    const state = await post("action", { image: page.image.position, ...order });
    await show(state);
    withResult(state.result);
  });
}

/** Save an edit of the image on screen. If one fails, so do those that were made on top of it. */
export function save(order, { goesOn = false } = {}) {
  const { image } = page;
  image.unsaved.push(order);
  page.isLeaving ||= goesOn;
  inTurn(async () => {
    if (image.unsaved[0] !== order) throw page.isGone ? new GoneError() : new Error("That was not saved. Look at the image again.");
    try {
      page.server = await post("action", { do: "edit", image: image.position, seen: image.revision, ...order });
      const { revision, drawing } = page.server.image;
      Object.assign(image, { revision, drawing: await withPicture(drawing) });
      image.unsaved.shift();
    } catch (error) {
      Object.assign(image, { unsaved: [], selected: -1 });
      throw error;
    }
    if (goesOn && page.server.next !== null) await show(await get("state", { image: page.server.next }));
  });
}

/** Offers can take seconds, so they go past the queue of actions. Boxes that are on screen are never swapped. */
async function askForOffer() {
  const { image, server } = page;
  if (isAsking || !canDraw() || isSaving() || image.offer?.boxes?.length) return;
  const key = `${server.generation} ${server.task === "segmentation" ? image.revision : image.drawing.isFinished}`;
  if (key === image.offerKey) return;
  isAsking = true;
  try {
    const answer = await fetch(`api/offer/${image.position}`);
    image.offer = answer.ok ? await withPicture(await answer.json()) : null;
    image.offerKey = key;
  } catch {
    return; // the next poll says that the server has stopped
  } finally {
    isAsking = false;
    page.render();
  }
  askForOffer();
}
