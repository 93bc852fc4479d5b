// What the reader is looking at. All charts share it, and it outlasts a reload.

/** `zoom` is the first and last step that charts show, and `step` the one that is pointed at. */
const view = { zoom: null, prompts: {}, open: {}, live: true, ...history.state, step: null };
const watchers = [];

// A notebook's frame may not use the history.
const remember = () => window === top && history.replaceState({ ...view, scroll: scrollY }, "");
addEventListener("beforeunload", () => void remember());

function update(changes) {
  set(view, changes);
  for (const watcher of watchers) watcher();
}

const shownSteps = () => view.zoom ?? [0, lastStep];

function zoomTo(from, to) {
  const width = Math.max(2, Math.round(to - from));
  const first = Math.max(0, Math.min(Math.round(from), lastStep - width));
  update({ zoom: width < lastStep ? [first, first + width] : null });
}

function zoomBy(factor, step) {
  const [from, to] = shownSteps(), centre = step ?? (from + to) / 2;
  zoomTo(centre - (centre - from) * factor, centre + (to - centre) * factor);
}

function zoomControls() {
  const ends = ["first step shown", "last step shown"].map((ariaLabel) => {
    const onchange = () => zoomTo(...ends.map((each) => +each.value));
    return set(el("input"), { type: "number", min: 0, max: lastStep, ariaLabel, onchange });
  });
  const back = button("Show all steps", () => update({ zoom: null }));
  const show = () => {
    back.disabled = !view.zoom;
    shownSteps().forEach((step, i) => {
      if (ends[i].dataset.step !== String(step)) ends[i].value = ends[i].dataset.step = step;
    });
  };
  watchers.push(show);
  show();
  const by = (text, ariaLabel, factor) => button(text, () => zoomBy(factor), { ariaLabel });
  return el("div.zoom", ends[0], "to", ends[1], by("+", "zoom in", 0.5), by("−", "zoom out", 2), back);
}

/** A part that is made when it is first opened. */
function folded(title, make) {
  const part = el("details", el("summary", title));
  part.addEventListener("toggle", () => part.append(make()), { once: true });
  part.addEventListener("toggle", () => (view.open[title] = part.open));
  return set(part, { open: Boolean(view.open[title]) });
}

const RELOAD_MS = 30_000, AT_REST_MS = 10_000;

/** The page of a run that is going loads itself again, but not under the reader's hands. */
function reloader() {
  if (window !== top || !runs.some((run) => run.status?.state === "going")) return null;
  let due = Date.now() + RELOAD_MS;
  for (const kind of ["pointermove", "pointerdown", "keydown", "wheel"]) {
    addEventListener(kind, () => (due = Math.max(due, Date.now() + AT_REST_MS)), { passive: true });
  }
  setInterval(() => {
    if (!view.live || Date.now() < due || !getSelection().isCollapsed) return;
    remember();
    location.reload();
  }, 1000);
  const onchange = (event) => (view.live = event.target.checked);
  return el("label.note", set(el("input"), { type: "checkbox", checked: view.live, onchange }), " Reload while it is going");
}
