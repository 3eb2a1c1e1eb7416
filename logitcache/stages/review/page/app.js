// All text reaches the page as text nodes, never as markup.
const PAGE = 120;
const POLL_MS = 1000, BUSY_POLL_MS = 150;
const VIEWS = {
  queue: ["To label", "The photos whose labels teach most. Every sixth is drawn at random, for the estimate.", "Every photo has a label."],
  doubts: ["Doubted labels", "Labels from before, which a head fitted without them disagrees with.", "No earlier label is doubted."],
  changed: ["Changed class", "Photos with no label whose class is no longer the teacher's first answer, the latest first.", "No photo has changed its class yet."],
  labelled: ["Labelled", "The latest first.", "No photo has a label yet."],
  unusable: ["Unusable", "Students do not learn from these. A class brings a photo back.", "No photo is marked unusable."],
};
const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

let state = null, photos = [], total = 0, cursor = 0, anchor = 0, match = 0;
let view = decodeURIComponent(location.hash.slice(1)) || "queue";
let failure = "", isOffline = false, isFinished = false, reorder = false, timer = 0, loads = 0;
let steps = Promise.resolve();
const selected = new Set(), cards = new Map();
const undos = JSON.parse(sessionStorage.getItem("undos") ?? "[]");

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

async function api(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, options).catch(() => {
    throw new Error("logitcache review is not running. Start it again, and this page goes on.");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `The request failed with status ${response.status}.`);
  return answer;
}

// Keys may come faster than the disk, so each step waits for the one before it.
function step(work) {
  steps = steps.then(work).catch((error) => { failure = `Not saved. ${error.message}`; }).then(draw);
}

async function save(path, body) {
  const before = await api(path, body);
  loads++; // an answer that is on its way is from before this
  failure = "";
  $("status").textContent = "Saved";
  pollIn(0);
  return before;
}

function remember(undo) {
  if (undo) undos.push(undo);
  sessionStorage.setItem("undos", JSON.stringify(undos.slice(-200)));
}

// ---- Loading

function pollIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(poll, milliseconds);
}

async function poll() {
  if (isFinished) return;
  try {
    const next = await api("state"), isNew = next.version !== state?.version || isOffline;
    state = next;
    isOffline = false;
    if (isNew || reorder) await load();
  } catch (error) {
    isOffline = error.message;
  }
  draw();
  pollIn(state?.fitting ? BUSY_POLL_MS : POLL_MS);
}

// Photos keep their places, so that nothing moves under the pointer. In the queue only the next two do.
async function load(more = 0) {
  const mine = ++loads, count = Math.max(PAGE, photos.length + more);
  const answer = await api(`photos?${new URLSearchParams({ view, count })}`);
  if (mine !== loads) return void (state && (state.version = -1));
  const fresh = new Map(answer.photos.map((photo) => [photo.id, photo])), current = photos[cursor];
  let kept = photos.filter((photo) => fresh.has(photo.id) || selected.has(photo.id) || (photo.isDone && view !== "queue"));
  if (view === "queue" && !selected.size) kept = photos.slice(0, cursor + 2).filter((photo) => !photo.label);
  if (reorder) kept = [];
  const known = new Set(kept.map((photo) => photo.id));
  // The suggestion that the user is looking at is the one that Enter accepts.
  const updated = (photo) => ({ ...photo, ...fresh.get(photo.id), ...(photo === current && photo.guesses.length && { guesses: photo.guesses }) });
  photos = [...kept.map(updated), ...answer.photos.filter((photo) => !known.has(photo.id))];
  total = answer.total;
  cursor = reorder ? 0 : Math.max(0, photos.findIndex((photo) => photo.id === current?.id));
  reorder &&= state.fitting;
}

function show(next) {
  view = next;
  history.replaceState(null, "", `#${encodeURIComponent(view)}`);
  photos = [];
  total = null;
  cursor = anchor = 0;
  selected.clear();
  document.querySelector("main").scrollTop = 0;
  step(() => load());
  $("grid").focus({ preventScroll: true });
}

// ---- Changing

const targets = () => (selected.size ? photos.filter((photo) => selected.has(photo.id)) : photos.slice(cursor, cursor + 1));
const suggestion = (photo) => photo.label || photo.guesses[0]?.[0];

function mark(labelOf, note = "reviewed") {
  closeSearch();
  step(async () => {
    const chosen = targets().filter((photo) => labelOf(photo) !== undefined);
    if (!chosen.length) return;
    const before = await save("marks", Object.fromEntries(chosen.map((photo) => [photo.id, [labelOf(photo), note]])));
    remember({ path: "marks", body: before, view, photos: view === "queue" ? structuredClone(chosen) : [] });
    const done = new Map(chosen.map((photo) => [photo.id, labelOf(photo)]));
    const last = photos.findLastIndex((photo) => done.has(photo.id));
    photos = photos.map((photo) => (done.has(photo.id) ? { ...photo, label: done.get(photo.id), note, isDone: true } : photo));
    if (view === "queue") photos = photos.filter((photo) => !photo.isDone);
    selected.clear();
    moveTo(view === "queue" ? last + 1 - done.size : last + 1);
  });
}

function undo() {
  step(async () => {
    const last = undos.at(-1);
    if (!last) return;
    await save(last.path, last.body);
    undos.pop();
    remember();
    $("status").textContent = "Undone";
    reorder = last.path === "classes";
    if (last.view !== view) return;
    photos = [...last.photos, ...photos.filter((photo) => view !== "queue" || !(photo.id in last.body))];
    for (const photo of photos.filter((each) => each.id in last.body)) {
      [photo.label, photo.note] = last.body[photo.id] ?? ["", ""];
      photo.isDone = false;
    }
    moveTo(photos.findIndex((photo) => photo.id in last.body));
  });
}

function describe(name, descriptions) {
  $("status").textContent = "Reading the descriptions…";
  step(async () => {
    const described = Object.fromEntries([...Object.entries(state.described), [name, descriptions]]);
    remember({ path: "classes", body: await save("classes", described) });
    state = await api("state");
    reorder = true;
    if (view !== `class:${name}`) show(`class:${name}`);
  });
}

function finish() {
  step(async () => {
    const { labels, labelled, commands } = await api("finish", {});
    isFinished = true;
    const next = commands.length ? "Carry on with:" : "Label photos of two classes or more to make a teacher.";
    $("done").querySelector("p").textContent = `${number(labelled)} labelled. The list is ${labels}. ${next}`;
    $("done").querySelector("pre").textContent = commands.join("\n\n");
    $("done").showModal();
  });
}

function moveTo(place, extend = false) {
  cursor = Math.max(0, Math.min(place, photos.length - 1));
  if (extend) photos.slice(Math.min(anchor, cursor), Math.max(anchor, cursor) + 1).forEach((photo) => selected.add(photo.id));
  else anchor = cursor;
  draw();
  cards.get(photos[cursor]?.id)?.scrollIntoView({ block: "nearest" });
  if (view !== "queue" && cursor > photos.length - 12 && photos.length < total) step(() => load(PAGE));
}

function toggle(photo) {
  if (photo && !selected.delete(photo.id)) selected.add(photo.id);
}

// ---- Drawing

const viewNames = () => [...Object.keys(VIEWS), ...state.classes.map(({ name }) => `class:${name}`)];

// Elements are made anew only when their content changes, so that focus and clicks survive a poll.
function fill(parent, content, make) {
  const key = JSON.stringify(content);
  if (parent.dataset.key === key) return;
  const focused = [...parent.children].indexOf(document.activeElement);
  parent.dataset.key = key;
  parent.replaceChildren(...make());
  parent.children[focused]?.focus();
}

function draw() {
  const problem = failure || isOffline || state?.problem || "";
  Object.assign($("problem"), { hidden: !problem || isFinished, textContent: problem });
  if (problem) $("status").textContent = "";
  if (!state) return;
  Object.assign($("notice"), { hidden: !state.notice, textContent: state.notice });
  drawHeader();
  drawViews();
  drawGrid();
  drawPanel();
}

function drawHeader() {
  const { estimate, views, moved, fitting } = state;
  const change = fitting ? "; fitting…" : moved ? `; the last fit moved ${number(moved)}` : "";
  $("progress").textContent = `${number(views.labelled)} of ${number(state.photos)} labelled${change}`;
  $("estimate").textContent = estimate?.photos >= 5
    ? `Accuracy about ${percent(estimate.hits / estimate.photos)} (${Math.floor(estimate.low)}–${Math.ceil(estimate.high)}%), from ${number(estimate.photos)} random photos`
    : "Accuracy: not yet known. It takes five random photos";
  $("undo").disabled = !undos.length;
}

function drawViews() {
  const button = (name, title, count) => element("button", { onclick: () => show(name), ariaCurrent: name === view ? "true" : null },
    element("span", {}, title), element("small", {}, count === undefined ? "" : number(count)));
  fill($("views"), [view, state.views, state.classes], () => [
    ...Object.entries(VIEWS).map(([name, [title]]) => button(name, title, state.views[name])),
    element("hr"),
    ...state.classes.map(({ name, photos }) => button(`class:${name}`, name, photos)),
  ]);
  const name = view.slice("class:".length);
  const [title, hint, empty] = VIEWS[view] ?? [name, "The least sure first, and the labelled last.", "No photo has this class."];
  $("title").textContent = title;
  $("hint").textContent = hint;
  const isWaiting = total === null || (view === "queue" && state.views.labelled + state.views.unusable < state.photos);
  Object.assign($("empty"), { hidden: photos.length > 0, textContent: isWaiting ? "Loading…" : empty });
  $("more").hidden = view === "queue" || photos.length >= total;
  $("describe").hidden = view in VIEWS || !state.reads_text;
  const own = Object.hasOwn(state.described, name) ? state.described[name].join("\n") : "";
  if ($("descriptions").dataset.key !== view + own) Object.assign($("descriptions"), { value: own }).dataset.key = view + own;
  if ($("title").dataset.key !== view) $("views").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  $("title").dataset.key = view;
}

function caption({ label, note, guesses: [guess], was }) {
  if (note === "unusable") return [element("b", {}, "unusable")];
  const doubt = view === "doubts" && guess && guess[0] !== label ? `${guess[0]}? ${percent(guess[1])}` : "";
  if (label) return [element("b", {}, `✓ ${label}`), element("small", {}, doubt)];
  if (!guess) return [element("small", {}, "no class yet")];
  return [`${guess[0]} ${percent(guess[1])}`, element("small", {}, was && view === "changed" ? `was ${was}` : "")];
}

function drawGrid() {
  const shown = photos.map((photo, place) => {
    if (!cards.has(photo.id)) {
      const image = element("img", { loading: "lazy", src: `/photo/small/${photo.id}`, alt: photo.key, draggable: false });
      cards.set(photo.id, element("figure", { id: `p${photo.id}`, role: "option" }, image, element("figcaption")));
    }
    const card = cards.get(photo.id);
    card.className = [place === cursor && "current", photo.label && "labelled", photo.note === "unusable" && "unusable"].filter(Boolean).join(" ");
    card.ariaSelected = selected.has(photo.id);
    fill(card.lastChild, [view, photo], () => caption(photo));
    return card;
  });
  fill($("grid"), photos.map((photo) => photo.id), () => shown);
  $("grid").setAttribute("aria-activedescendant", shown[cursor]?.id ?? "");
}

function drawPanel() {
  const photo = photos[cursor], many = selected.size > 0;
  $("panel").style.visibility = photo ? "" : "hidden";
  if (!photo) return void $("large").close();
  const source = `/photo/large/${photo.id}`;
  for (const image of [$("current"), $("large").firstChild]) {
    if (image.getAttribute("src") !== source) Object.assign(image, { src: source, alt: photo.key });
  }
  if (photos[cursor + 1]) element("img", { src: `/photo/large/${photos[cursor + 1].id}` });
  $("about").textContent = many ? `${number(selected.size)} selected` : photo.key;
  fill($("other"), state.other, () => [state.other === "other" ? "Other " : `${state.other} `, element("kbd", {}, "0")]);
  const choice = (title, chance, key, labelOf) => element("button", { className: key === "Enter" ? "main" : "", onclick: () => mark(labelOf) },
    element("span", {}, title), element("small", {}, `${chance ? percent(chance) : ""} `, element("kbd", {}, key)));
  fill($("guesses"), [photo, many], () => many ? [choice("Accept each one's class", 0, "Enter", suggestion)]
    : options(photo).map(([name, chance], n) => choice(name, chance, n ? `${n + 1}` : "Enter", () => name)));
  const found = matches();
  $("guesses").classList.toggle("passed", $("search").value !== "");
  $("search").ariaExpanded = found.length > 0;
  fill($("matches"), [found, match, $("search").value], () => found.length || !$("search").value
    ? found.map((name, n) => element("button", { role: "option", tabIndex: -1, ariaSelected: n === match, onclick: () => mark(() => name) }, name))
    : [element("small", {}, "No class has these letters. Add one beside the list of classes.")]);
}

// The photo's label first, if it has one, and then the head's guesses.
function options({ label, guesses }) {
  const others = guesses.filter(([name]) => name !== label);
  return label ? [[label, guesses.find(([name]) => name === label)?.[1]], ...others] : others;
}

function matches() {
  const plain = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ");
  const typed = plain($("search").value).trim();
  if (!typed) return [];
  const rank = (name) => (name === typed ? 0 : name.startsWith(typed) ? 1 : name.includes(` ${typed}`) ? 2 : 3);
  return state.classes.map(({ name }) => name)
    .filter((name) => typed.split(" ").every((word) => plain(name).includes(word)))
    .sort((a, b) => rank(plain(a)) - rank(plain(b))).slice(0, 8);
}

function closeSearch() {
  $("search").value = "";
  match = 0;
  $("grid").focus({ preventScroll: true });
}

// ---- Keys and clicks

function searchKey(key) {
  const found = matches(), turn = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (turn && found.length) match = (match + turn + found.length) % found.length;
  else if (key === "Escape") closeSearch();
  else if (key === "Enter" && found.length) { const name = found[match]; mark(() => name); }
  else return false;
  return true;
}

function gridKey({ key, shiftKey, ctrlKey, metaKey, altKey, target }) {
  const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
  const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  const turn = { "[": -1, "]": 1 }[key];
  if (turn) show(viewNames().at((viewNames().indexOf(view) + turn) % viewNames().length));
  else if ((ctrlKey || metaKey) && key === "z") undo();
  else if ((ctrlKey || metaKey) && key === "a") photos.forEach((photo) => selected.add(photo.id));
  else if (ctrlKey || metaKey || altKey || (target.matches("button") && [" ", "Enter"].includes(key))) return false;
  else if (move) step(() => moveTo(cursor + move, shiftKey));
  else if (key === " ") step(() => toggle(photos[cursor]));
  else if (key === "Enter") mark(suggestion);
  else if (["1", "2", "3", "4"].includes(key)) mark(() => photos[cursor] && options(photos[cursor])[key - 1]?.[0]);
  else if (key === "0") mark(() => state.other);
  else if (key === "Delete") mark(() => "", "unusable");
  else if (key === "+") $("large").open ? $("large").close() : photos.length && $("large").showModal();
  else if (key === "Escape" && !$("large").open) selected.clear();
  else {
    if (/^(\p{L}|[5-9/])$/u.test(key)) { $("large").close(); $("search").focus(); }
    return key === "/";
  }
  return true;
}

document.addEventListener("keydown", (event) => {
  if (!state || isFinished || event.isComposing) return;
  if (event.target.matches("#new-class, textarea")) return void (event.key === "Escape" && $("grid").focus());
  if (event.target === $("search") ? searchKey(event.key) : gridKey(event)) {
    event.preventDefault();
    draw();
  }
});

$("grid").onclick = ({ target, shiftKey, ctrlKey, metaKey }) => {
  const place = photos.findIndex((photo) => cards.get(photo.id).contains(target));
  if (place < 0) return;
  if (ctrlKey || metaKey) toggle(photos[place]);
  else if (!shiftKey) selected.clear();
  moveTo(place, shiftKey);
};
$("grid").ondblclick = $("current").onclick = () => $("large").showModal();
$("large").onclick = () => $("large").close();
$("done").oncancel = (event) => event.preventDefault();
$("search").oninput = () => { match = 0; draw(); };
$("other").onclick = () => mark(() => state.other);
$("unusable").onclick = () => mark(() => "", "unusable");
$("undo").onclick = undo;
$("finish").onclick = finish;
$("more").onclick = () => step(() => load(PAGE));
$("describe").onsubmit = (event) => {
  event.preventDefault();
  describe(view.slice("class:".length), $("descriptions").value.split("\n").map((line) => line.trim()).filter(Boolean));
};
$("add").onsubmit = (event) => {
  event.preventDefault();
  const name = $("new-class").value.trim().replace(/\s+/g, " ");
  $("new-class").value = "";
  if (state.classes.some((each) => each.name === name)) show(`class:${name}`);
  else if (name) describe(name, []);
};

$("grid").focus();
poll();
