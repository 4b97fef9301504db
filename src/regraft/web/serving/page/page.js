// The front page of `serve`: a photo or the camera in, the answer drawn.

import { $, element, number, write } from "./dom.js";

const MOST_CLASSES = 40;
const SHARES = /^(confidence$|area_)/;
const SHOWN_OTHERWISE = ["label", "labels", "value", "unfamiliar", "error"];
let turn = 0; // only the newest question gets its answer shown
let camera = null;

function complain(text) {
  $("#banner").hidden = !text;
  write("#banner span", text);
}

async function fetched(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Start `regraft serve` again.");
  });
  const content = await response.json();
  if (!response.ok) throw new Error(content.error);
  return content;
}

/** Show the answer for an image, and return whether there is one. */
async function ask(image, name) {
  const own = ++turn;
  const body = new FormData();
  body.append("image", image, name);
  const reply = await fetched("draw", { method: "POST", body }).then(
    ([first]) => ({ ...first, problem: first.drawing ? "" : `${name} cannot be read: ${first.rows[0].error}.` }),
    (error) => ({ problem: error.message }),
  );
  if (own === turn) show(reply);
  return !reply.problem;
}

function show({ rows, answer, drawing, problem }) {
  document.body.classList.remove("waiting");
  complain(problem);
  $("#empty").hidden = !problem;
  $("#drawing").hidden = $("#result").hidden = Boolean(problem);
  if (problem) return;
  $("#drawing").src = drawing;
  write("#answer", answer);
  const row = rows.length === 1 && !rows[0].bbox ? rows[0] : {}; // objects are in the drawing
  $("#unfamiliar").hidden = !row.unfamiliar;
  const fields = Object.entries(row).filter(([name]) => !SHOWN_OTHERWISE.includes(name));
  $("#result dl").replaceChildren(...fields.flatMap(([name, value]) => [
    element("dt", {}, name.replace(/^area_/, "")),
    element("dd", {}, cell(name, value)),
  ]));
}

function cell(name, value) {
  if (typeof value !== "number") return String(value);
  return SHARES.test(name) ? `${(100 * value).toFixed(1)}%` : value.toLocaleString("en", { maximumSignificantDigits: 4 });
}

function askAbout(file) {
  if (!file) return;
  stopCamera();
  document.body.classList.add("waiting");
  ask(file, file.name);
}

function stopCamera() {
  camera?.getTracks().forEach((track) => track.stop());
  camera = null;
  write("#camera", "Use the camera");
}

/** Send one frame after another, each as soon as the last is answered. */
async function startCamera() {
  if (!navigator.mediaDevices) return complain("Browsers lend the camera only to 127.0.0.1 and https. Choose a photo.");
  $("#camera").disabled = true;
  try {
    const own = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    const [video, canvas] = [$("video"), element("canvas")];
    camera = video.srcObject = own;
    await video.play();
    $("#camera").disabled = false;
    write("#camera", "Stop the camera");
    while (camera === own) {
      Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
      canvas.getContext("2d").drawImage(video, 0, 0);
      const frame = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
      if (camera === own && !((await ask(frame, "camera")) && own.active) && camera === own) stopCamera();
    }
  } catch (error) {
    stopCamera();
    $("#camera").disabled = false;
    complain(`The camera cannot be used: ${error.message}.`);
  }
}

async function describe() {
  const { task, classes, summary } = await fetched("model");
  write("#folder", `A model for ${task}`);
  const chips = classes.slice(0, MOST_CLASSES).map((name) => element("span", { className: "chip plain" }, name));
  const more = classes.length - chips.length;
  $("#classes").replaceChildren(...chips, more ? `and ${number(more)} more` : "");
  $("#summary").replaceChildren(...summary.map((line) => element("li", {}, line)));
}

$("#choose").onclick = $("#empty").onclick = () => $("#file").click();
$("#camera").onclick = () => (camera ? stopCamera() : startCamera());
$("#file").onchange = ({ target }) => {
  askAbout(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => askAbout(event.clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") askAbout(event.dataTransfer.files[0]);
};
write("#example", `curl --data-binary @photo.jpg ${new URL("predict", location.href)}`);
describe().catch((error) => complain(error.message));
