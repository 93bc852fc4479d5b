// Finding logged groups: by step, by search, and by following one prompt over the steps.

const MOST_MATCHES = 40;

for (const run of runs) {
  const ofSteps = (steps, evaluation) =>
    Object.entries(steps).flatMap(([step, groups]) => groups.map((group) => ({ ...group, step: +step, evaluation })));
  run.groups = [...ofSteps(run.rollouts, ""), ...Object.entries(run.evaluated).flatMap(([name, steps]) => ofSteps(steps, name))];
}

const rewardOf = (group) => mean(group.responses.map((each) => each.reward).filter((reward) => typeof reward === "number"));
const questionOf = (group) => (group.prompt.at(-1)?.text ?? "").replace(/<image [^>]*>|\s+/g, " ").trim().slice(0, 60);
const placeOf = (group) => `${group.evaluation ? `${group.evaluation}, ` : ""}step ${whole(group.step)}`;

function textsOf({ prompt, answer, row, source, responses }) {
  const turnsOf = (each) => each.turns ?? each.calls.flatMap((call) => call.turns);
  const said = [...prompt, ...responses.flatMap(turnsOf)].map((turn) => turn.text);
  const judged = responses.flatMap((each) => [each.extracted, each.error, ...Object.values(each.notes ?? {})]);
  return [...said, answer, ...judged, row, source].filter((text) => typeof text === "string");
}

/** The words around the first match in a group, if it has one. */
function matchIn(group) {
  for (const text of (group.texts ??= textsOf(group))) {
    const at = text.toLowerCase().indexOf(searched());
    if (at >= 0) return `${at > 30 ? "…" : ""}${text.slice(Math.max(0, at - 30), at + searched().length + 50)}`;
  }
}

function prompts() {
  const logged = runs.filter((run) => run.groups.length);
  const [title, none, hint] = runs.every((run) => run.supervised)
    ? ["Trained rows", "No rows were logged.", "The first rows of some steps. Their replies are the data's."]
    : ["Responses", "No rollouts were logged.", "The first groups of some steps and evaluations, best response first."];
  if (!logged.length) return section("groups", title, note(none));

  // The reader's wish outlasts a run or a set that cannot meet it.
  const wish = view.prompts, [ofRun, ofSet, ofStep, ofGroup] = ["run", "set", "step", "group"].map((name) => set(el("select"), { name, ariaLabel: name }));
  const [matches, shown] = [el("div.matches"), el("div")];
  const offer = (select, options, value) => {
    select.replaceChildren(...options.map(([own, text]) => new Option(text, own)));
    set(select, { value, hidden: options.length < 2 && (select === ofRun || select === ofSet) });
  };
  const go = (changes) => (set(wish, changes), show());
  const at = ({ evaluation, step, number: group, key }) => ({ evaluation, step, group, key });
  let current, here;

  function show() {
    const run = logged[wish.run] ?? logged[0], sets = distinct(run.groups.map((group) => group.evaluation));
    const evaluation = sets.includes(wish.evaluation) ? wish.evaluation : sets[0];
    const own = run.groups.filter((group) => group.evaluation === evaluation), steps = distinct(own.map((group) => group.step));
    const step = steps[nearest(steps, wish.step ?? steps.at(-1))];
    here = own.filter((group) => group.step === step);
    const same = here.filter((group) => group.key === wish.key);
    current = same.find((group) => group.number === wish.group) ?? same[0] ?? here.find((group) => group.responses.some((each) => each.advantage)) ?? here[0];
    const earned = (group) => (group.evaluation || isRewarded(run) ? `reward ${number(rewardOf(group))}` : "");
    offer(ofRun, logged.map((each, i) => [i, each.label]), logged.indexOf(run));
    offer(ofSet, sets.map((name) => [name, name ? `evaluation on ${name}` : "training"]), evaluation);
    offer(ofStep, steps.toReversed().map((each) => [each, `step ${whole(each)}`]), step);
    offer(ofGroup, here.map((group, i) => [i, [`${group.number}: ${questionOf(group)}`, earned(group)].filter(Boolean).join(" · ")]), here.indexOf(current));

    const visits = run.groups.filter((group) => group.key === current.key).sort((a, b) => a.step - b.step);
    const visit = (group) => button([placeOf(group), " ", el("b", earned(group))], () => (go(at(group)), shown.querySelector("[aria-current]").focus()), { ariaCurrent: group === current ? "true" : null });
    const trail = visits.length > 1 ? el("div.trail", el("span.note", "This prompt at"), visits.map(visit)) : note("The page has this prompt at no other step.");
    const about = note([current.source, current.row].filter(Boolean).join(" · "));
    shown.replaceChildren(el("div", promptOf(current), about, trail, responsesOf(run, current)));

    const found = searched() ? run.groups.filter(matchIn).sort((a, b) => b.step - a.step) : [];
    const match = (group) => button([el("b", placeOf(group)), " ", withMarks(matchIn(group))], () => (go(at(group)), shown.scrollIntoView({ block: "nearest" })));
    const count = `${whole(found.length)} of the page's ${counted(run.groups.length, "group")} match${found.length === 1 ? "es" : ""}.`;
    const more = found.length > MOST_MATCHES ? ` These are the latest ${MOST_MATCHES}.` : "";
    matches.replaceChildren(...(searched() ? [set(note(count + more), { role: "status" }), el("div", found.slice(0, MOST_MATCHES).map(match))] : []));
  }

  ofRun.onchange = () => go({ ...at(current), step: wish.step ?? current.step, run: +ofRun.value });
  ofSet.onchange = () => go({ ...at(current), evaluation: ofSet.value });
  ofStep.onchange = () => go({ ...at(current), step: +ofStep.value });
  ofGroup.onchange = () => go(at(here[ofGroup.value]));
  const search = set(el("input"), { type: "search", name: "search", ariaLabel: "search", placeholder: "Search prompts and responses", value: wish.search ?? "" });
  search.oninput = () => go({ search: search.value });
  show();
  const choices = el("div.choices", ofRun, ofSet, ofStep, ofGroup, search);
  return section("groups", title, note(`${hint} The folders rollouts/ and evals/ have the rest.`), choices, matches, shown);
}
