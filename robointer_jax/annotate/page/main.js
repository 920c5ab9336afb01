// The review page. Text from the dataset reaches it only through textContent and value.

import { clipAt, paint } from "./paint.js";
import { Store, request } from "./store.js";

const $ = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const GRIPPER = 0;
const SIGNS = { open: "○", accepted: "✓", rejected: "✗" };
const FRAMES_A_SECOND = 15;

const listing = await request("episodes");
let store;
let [frame, isPlaying, clicksGripper, showsOverlays] = [0, false, false, true];
let shown = null; // The frame on the canvas, which a click refers to.
let [isPainting, needsPaint] = [false, false];

const currentClip = () => clipAt(store.marks.clips, frame);
const editClip = (change, kind) => currentClip() && store.edit((marks) => change(clipAt(marks.clips, frame), marks.clips), kind);

function cut() {
  if (currentClip()?.start === frame) return;
  editClip((clip, clips) => {
    const contact = clip.contact !== null && clip.contact >= frame ? clip.contact : null;
    clips.splice(clips.indexOf(clip) + 1, 0, { ...clip, start: frame, contact, subtask: "", skill: null, model_labelled: false });
    Object.assign(clip, { end: frame - 1, finished: true, contact: contact === null ? clip.contact : null });
  });
}

function merge() {
  if (currentClip() === store.marks.clips[0]) return;
  editClip((clip, clips) => {
    const before = clips[clips.indexOf(clip) - 1];
    Object.assign(before, { end: clip.end, finished: clip.finished, contact: before.contact ?? clip.contact, skill: before.skill ?? clip.skill });
    if (!before.subtask) Object.assign(before, { subtask: clip.subtask, model_labelled: clip.model_labelled });
    clips.splice(clips.indexOf(clip), 1);
  });
}

async function judge(verdict) {
  const judged = store;
  judged.edit((marks) => (marks.verdict = verdict));
  if ((await judged.save()) && store === judged) await step(1);
}

function seek(wanted) {
  frame = Math.max(0, Math.min(wanted, store.episode.length - 1));
  render();
}

async function open(number, discarding = false) {
  const [key] = listing.episodes[number] ?? [];
  if (key && (discarding || !store || (await store.save()))) {
    try {
      const opened = await Store.open(key, render);
      if (discarding || !store?.isDirty) {
        [store, frame, isPlaying, shown] = [opened, store?.key === key ? frame : 0, false, null];
        history.replaceState(null, "", `#${key}`);
        store.poll();
      }
    } catch (error) {
      if (!store) throw error;
      store.problem = error.message;
    }
  }
  render();
}

const position = () => listing.episodes.findIndex(([key]) => key === store.key);
const step = (by) => open(position() + by);
const clicked = (click) => click.object === (clicksGripper ? GRIPPER : currentClip()?.object);

const ACTIONS = {
  a: ["Accept", () => judge("accepted")],
  r: ["Reject", () => judge("rejected")],
  c: ["Cut here", cut],
  m: ["Merge back", merge],
  t: ["Contact here", () => editClip((clip) => (clip.contact = clip.contact === frame ? null : frame))],
  u: ["Unfinished", () => editClip((clip) => (clip.finished = !clip.finished))],
  g: ["Click gripper", () => (clicksGripper = !clicksGripper)],
  e: ["Edit subtask", () => $("subtask").select()],
  s: ["Pick skill", () => $("skill").focus()],
  x: ["Clear clicks", () => store.edit((marks) => (marks.clicks = marks.clicks.filter((click) => !clicked(click))))],
  z: ["Undo", () => store.undo()],
  " ": ["Play", () => (isPlaying = !isPlaying)],
  o: ["Overlays", () => (showsOverlays = !showsOverlays)],
  p: ["Previous", () => step(-1)],
  n: ["Next", () => step(1)],
};

function act(key) {
  ACTIONS[key][1]();
  render();
}

function render() {
  const { marks, episode, status } = store;
  const clip = currentClip();
  const number = position();
  listing.episodes[number][2] = store.saved.verdict;
  $("episodes").selectedIndex = number;
  $("episodes").options[number].text = `${SIGNS[store.saved.verdict]} ${episode.name}`;
  const count = (verdict) => listing.episodes.filter((one) => one[2] === verdict).length;
  $("counts").textContent = `${count("accepted")} accepted, ${count("rejected")} rejected, ${count("open")} open`;

  $("problem").hidden = !(store.problem || status.fault);
  $("problem").firstChild.textContent = store.problem || status.fault;
  $("reload").hidden = !store.isOvertaken;
  Object.assign($("verdict"), { textContent: marks.verdict, className: marks.verdict });
  $("saved").textContent = !store.isDirty ? "Saved" : store.isSaving ? "Saving" : "Not saved";
  $("work").textContent = status.work ?? "";
  $("camera").textContent = `${status.camera ?? ""}${episode.lag ? ` The log is shifted by ${episode.lag} frames.` : ""}`;
  $("target").textContent = clicksGripper
    ? "A click marks the point between the fingertips."
    : clip?.object ? `A click marks object ${clip.object}.` : "Choose this clip's object to click on it.";

  $("clip").disabled = !clip;
  const contact = clip && clip.contact !== null ? `, contact at ${clip.contact}` : "";
  $("range").textContent = clip ? `Frames ${clip.start} to ${clip.end}${contact}` : "Between clips";
  $("drafted").hidden = !clip?.model_labelled;
  const values = { instruction: marks.instruction, subtask: clip?.subtask, skill: clip?.skill, object: clip?.object };
  for (const [id, value] of Object.entries(values)) if ($(id).value !== String(value ?? "")) $(id).value = value ?? "";
  for (const [key, isOn] of [["u", clip?.finished === false], ["g", clicksGripper], [" ", isPlaying], ["o", showsOverlays]]) buttons[key].ariaPressed = isOn;

  Object.assign($("frame"), { max: episode.length - 1, value: frame });
  $("place").textContent = `Frame ${frame} of ${episode.length}`;
  $("timeline").replaceChildren(
    ...marks.clips.map((one) => mark(one === clip ? "clip current" : "clip", one.start, one.end + 1, one.subtask || one.skill)),
    ...marks.clips.filter((one) => one.contact !== null).map((one) => mark("contact", one.contact + 0.5)),
    ...marks.clicks.map((click) => mark("click", click.frame)),
    mark("now", frame + 0.5),
  );
  repaint();
}

function mark(className, from, to, textContent) {
  const share = (frames) => `${(100 * frames) / store.episode.length}%`;
  const span = element("span", { className, textContent });
  Object.assign(span.style, { left: share(from) }, to && { width: share(to - from) });
  return span;
}

async function load(src) {
  const response = await fetch(src);
  if (!response.ok) throw new Error(await response.text());
  return createImageBitmap(await response.blob());
}

// Only the latest frame is fetched, however fast the reviewer scrubs.
async function repaint() {
  needsPaint = true;
  if (isPainting) return;
  isPainting = true;
  while (needsPaint) {
    needsPaint = false;
    const [painted, wanted, canvas] = [store, frame, $("view")];
    try {
      const [picture, masks] = await Promise.all(["frames", "masks"].map((kind) => load(`episodes/${painted.key}/${kind}/${wanted}`)));
      if (painted !== store) continue;
      const room = $("stage").getBoundingClientRect();
      const scale = Math.min(room.width / picture.width, room.height / picture.height);
      for (const side of ["width", "height"]) {
        canvas[side] = Math.round(picture[side] * scale * devicePixelRatio);
        canvas.style[side] = `${picture[side] * scale}px`;
      }
      const { episode, marks } = store;
      paint(canvas, { picture, masks, episode, clicks: marks.clicks, frame: wanted, colours: listing.colours, tracePoints: listing.limits.trace, showsOverlays });
      canvas.dataset.frame = shown = wanted;
    } catch (error) {
      $("problem").hidden = false;
      $("problem").firstChild.textContent = store.problem || error.message;
    }
  }
  isPainting = false;
}

document.title = `Review ${listing.name}`;
$("dataset").textContent = listing.name;
for (const [, name, verdict] of listing.episodes) $("episodes").add(new Option(`${SIGNS[verdict]} ${name}`));
for (const skill of listing.skills) $("skill").add(new Option(skill));
for (let object = 1; object <= listing.limits.objects; object++) $("object").add(new Option(object));
for (const [field, colour] of Object.entries(listing.colours)) {
  $("legend").appendChild(element("span", { textContent: `■ ${field.replace("_", " ")}` })).style.color = `rgb(${colour})`;
  $("legend").append(" ");
}
const buttons = {};
for (const [key, [label]] of Object.entries(ACTIONS)) {
  buttons[key] = $("actions").appendChild(element("button", { onclick: () => act(key) }));
  buttons[key].append(element("kbd", { textContent: key.trim().toUpperCase() || "Space" }), ` ${label}`);
}

$("instruction").maxLength = $("subtask").maxLength = listing.limits.text;
$("instruction").oninput = ({ target }) => store.edit((marks) => (marks.instruction = target.value), "instruction");
$("subtask").oninput = ({ target }) =>
  editClip((clip) => Object.assign(clip, { subtask: target.value, model_labelled: false }), `subtask ${currentClip().start}`);
$("skill").onchange = ({ target }) => editClip((clip) => (clip.skill = target.value || null));
$("object").onchange = ({ target }) => editClip((clip) => (clip.object = Number(target.value) || null));
// A menu that kept the focus would take the next shortcut for a choice. One that is worked by keys keeps it until Enter.
let isPointing = false;
document.onpointerdown = () => (isPointing = true);
$("clip").onchange = ({ target }) => isPointing && target.matches("select") && target.blur();
$("clip").addEventListener("focusin", () => (isPlaying = false));
$("frame").oninput = ({ target }) => seek(target.valueAsNumber);
$("timeline").onclick = (event) => seek(Math.floor((event.offsetX / $("timeline").clientWidth) * store.episode.length));
$("episodes").onchange = ({ target }) => (target.blur(), open(target.selectedIndex));
$("reload").onclick = () => open(position(), true);
$("view").onclick = (event) => {
  const object = clicksGripper ? GRIPPER : clipAt(store.marks.clips, shown)?.object;
  if (shown === null || object === null || object === undefined) return;
  const area = $("view").getBoundingClientRect();
  const [x, y] = [(event.clientX - area.left) / area.width, (event.clientY - area.top) / area.height].map((value) => Math.max(0, Math.min(value, 1)));
  [frame, isPlaying] = [shown, false];
  store.edit((marks) => {
    if (clicksGripper) marks.clicks = marks.clicks.filter((click) => click.object !== GRIPPER || click.frame !== frame);
    marks.clicks.push({ frame, x, y, object, inside: clicksGripper || !event.shiftKey });
  });
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (isPointing && event.target.matches("label select")) event.target.blur();
  isPointing = false;
  if (document.activeElement.matches("label *")) {
    if (key === "escape" || key === "enter") event.target.blur();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "arrowleft" || key === "arrowright") seek(frame + (key === "arrowleft" ? -1 : 1) * (event.shiftKey ? 10 : 1));
  else if (/^[1-9]$/.test(key)) editClip((clip) => (clip.object = Number(key)));
  else if (Object.hasOwn(ACTIONS, key)) event.repeat || act(key);
  else return;
  event.preventDefault();
};
window.onbeforeunload = (event) => (store.isDirty ? event.preventDefault() : undefined);

const linked = listing.episodes.findIndex(([key]) => `#${key}` === location.hash);
await open(linked >= 0 ? linked : Math.max(0, listing.episodes.findIndex(([, , verdict]) => verdict === "open")));
new ResizeObserver(repaint).observe($("stage"));
setInterval(() => isPlaying && !isPainting && seek((frame + 1) % store.episode.length), 1000 / FRAMES_A_SECOND);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 400));
  await store.poll();
}
