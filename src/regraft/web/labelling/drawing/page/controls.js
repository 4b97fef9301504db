// Buttons and keys, and the parts of the page around the canvas. `boxes.js` and `strokes.js` export the same names.
import * as boxes from "./boxes.js";
import { $, element, fill, number, toast, write } from "./dom.js";
import { isDrawing, letGo, redraw, useTool, zoom } from "./stage.js";
import { act, canDraw, colourOf, isBlocked, isSaving, open, page, poll } from "./state.js";
import * as strokes from "./strokes.js";

const POLL_MS = 1000;
const LOOK_MS = 400; // for which a screen must have been shown, before it can be confirmed
const GONE = "The server has stopped, so nothing is saved. Run the command again, and open the address that it prints.";
let tool, sight = [], shownAt = Infinity;

function renderBanner() {
  const question = !page.isGone && page.server?.question;
  document.body.classList.toggle("blocked", isBlocked());
  $("#banner").hidden = !isBlocked();
  write("#banner span", question ? question.text : GONE);
  for (const [selector, text] of [["#restore", question?.restore], ["#agree", question?.accept]]) Object.assign($(selector), { hidden: !text, textContent: text });
  $("#saving").className = isBlocked() ? "failed" : isSaving() ? "" : "saved";
  write("#saving", isBlocked() ? "Not saving" : isSaving() ? "Saving…" : `Saved in ${page.server?.out ?? "…"}`);
}

function classButton({ name }, position) {
  const key = element("kbd", { textContent: position < 10 ? (position + 1) % 10 : "" });
  key.style.background = colourOf(name);
  return element("li", {}, element("button", { ariaPressed: name === page.chosen, onclick: () => choose(name) }, key, name));
}

function start(task) {
  useTool((tool = task === "detection" ? boxes : strokes));
  for (const each of document.querySelectorAll("[data-task]")) each.hidden = each.dataset.task !== task;
  if (page.chosen === null) $("#new-class").focus();
}

page.render = () => {
  const { server, image } = page;
  renderBanner();
  if (!server) return;
  if (!tool) start(server.task);
  fill($("#classes ul"), [server.classes, page.chosen], () => server.classes.map(classButton));
  write("#folder", server.folder);
  write("#command", server.command);
  write("#progress b", number(server.done));
  write("#progress span", `of ${number(server.count)} ${tool.doneWord}`);
  write("h1", image.name);
  write("#position + span", `of ${number(server.count)}`);
  if (document.activeElement !== $("#position")) $("#position").value = image.position + 1;
  $("#undo").disabled = !server.canUndo;
  $("#earlier").disabled = image.position === 0;
  $("#later").disabled = image.position === server.count - 1;
  $("#hide").ariaPressed = page.isHidden;
  $("footer").inert = !image.drawing;
  const advice = image.drawing ? tool.render() : `Nothing can be drawn on this image: ${image.fault}.`;
  write("#advice", !image.drawing ? advice : page.chosen === null ? "Type the name of your first class, and press Enter." : server.failure || advice);
  const now = [image, image.drawing && tool.sight(), page.isHidden, isBlocked()];
  if (now.some((part, index) => part !== sight[index])) [sight, shownAt] = [now, performance.now()];
  redraw();
};

/** Return an action on the drawing, which does nothing while that is not on screen. */
const onDrawing = (name, ...values) => () => canDraw() && !page.isHidden && !isDrawing() && tool[name](...values);

function confirm() {
  if (performance.now() - shownAt >= LOOK_MS) return onDrawing("confirm")();
  shownAt = performance.now(); // however often Enter is pressed, the screen must be looked at
  toast("Nothing was saved, as this had only just come into view.");
}

function choose(name) {
  if (name === undefined || isDrawing()) return;
  page.chosen = name;
  tool.choose(name);
}

function go(position) {
  if (position >= 0 && position < page.server.count && !page.isLeaving && !isDrawing()) open(position);
}

function escape() {
  if (letGo()) return;
  if (page.image.selected >= 0) page.image.selected = -1;
  else zoom(0);
}

const clicks = {
  "#undo": () => !isDrawing() && act({ do: "undo" }),
  "#help": () => $("#keys").showModal(),
  "#keys-close": () => $("#keys").close(),
  "#restore": () => act({ do: "restore", about: page.server.question.about }),
  "#agree": () => act({ do: "agree", about: page.server.question.about }),
  "#copy": () => navigator.clipboard.writeText(page.server.command).then(() => toast("Copied.")),
  "#earlier": () => go(page.image.position - 1),
  "#later": () => go(page.image.position + 1),
  "#zoom-in": () => zoom(1.5),
  "#zoom-out": () => zoom(1 / 1.5),
  "#hide": () => (page.isHidden = !page.isHidden),
  "#delete": onDrawing("erase"),
  "#eraser": onDrawing("erase"),
  "#reopen": onDrawing("reopen"),
  "#clear": onDrawing("clear"),
  "#confirm": confirm,
};
const keys = {
  Enter: confirm, Escape: escape, Delete: onDrawing("erase"), Backspace: onDrawing("erase"), "[": onDrawing("step", -1), "]": onDrawing("step", 1),
  ArrowLeft: clicks["#earlier"], ArrowRight: clicks["#later"], " ": clicks["#hide"], "?": clicks["#help"],
  "+": clicks["#zoom-in"], "=": clicks["#zoom-in"], "-": clicks["#zoom-out"],
};
for (const [selector, onclick] of Object.entries(clicks)) $(selector).addEventListener("click", onclick);

document.addEventListener("click", (event) => {
  // After a click with the pointer, Enter and Space belong to the image again.
  if (event.detail && !$("#keys").open && !event.target.closest("input:not([type=range]), label, code")) $("canvas").focus({ preventScroll: true });
  page.render();
});

function submit(input) {
  if (input.id === "position") go(Number(input.value) - 1);
  if (input.id === "new-class" && input.value.trim()) {
    const { image, image: { selected } } = page;
    act({ do: "add", name: input.value }, (name) => page.image === image && image.selected === selected && choose(name));
  }
  input.value = "";
  $("canvas").focus({ preventScroll: true });
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (!tool || $("#keys").open || isBlocked() || event.isComposing) return;
  if (target.matches("input:not([type=range])")) {
    if (key === "Escape") target.value = "";
    if (key === "Enter" || key === "Escape") submit(target);
  } else if (event.metaKey || (event.ctrlKey && !event.altKey)) { // Ctrl with Alt is how some keyboards type [ and ]
    if (key.toLowerCase() !== "z" || event.shiftKey) return;
    event.preventDefault();
    clicks["#undo"]();
  } else if (/^\p{L}$/u.test(key)) $("#new-class").focus();
  else if (/^\d$/.test(key)) choose(page.server.classes[(Number(key) + 9) % 10]?.name);
  else if (keys[key] && !(target.matches("button") && ["Enter", " "].includes(key)) && !(target.id === "brush" && key.startsWith("Arrow"))) {
    event.preventDefault();
    if (!event.repeat || key !== "Enter") keys[key]();
  }
  page.render();
});

open(Number(location.hash.slice(1)) - 1);
setInterval(poll, POLL_MS);
