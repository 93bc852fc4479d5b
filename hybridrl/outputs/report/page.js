// The page, from top to bottom.

const sections = [
  several && ranking(),
  diagnoses(),
  training(),
  evaluations(),
  several && eachRun(),
  resources(),
  prompts(),
  section("more", "More", folded("Every other metric", otherMetrics), !several && folded("The recipe", recipes)),
].filter(Boolean);
const links = sections.map(({ id, firstChild }) => set(el("a", firstChild.textContent), { href: `#${id}`, onclick: jumpTo(id) }));

const state = !several && STATES[stateOf(runs[0])];
document.title = [several ? `${runs.length} runs` : runs[0].label, state, "hybridrl"].filter(Boolean).join(" · ");
document.querySelector("main").append(
  several ? comparedRuns() : overview(runs[0]),
  reloader() ?? "",
  el("nav", el("div.links", links), zoomControls()),
  ...sections,
  note(`Written by hybridrl, ${writtenAt}.`),
);
if (view.scroll) scrollTo(0, view.scroll);
