// What a comparison opens with: how its runs stand and differ, and their ranking.

function marked(run, text = run.label) {
  const node = el("span.marked", text);
  node.style.borderColor = run.colour;
  return node;
}

function settingsOf(run) {
  const flat = (value, key) =>
    value?.constructor === Object
      ? Object.entries(value).flatMap(([name, inner]) => flat(inner, key ? `${key}.${name}` : name))
      : [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return new Map([...(run.changes.length ? [["Changed on resume", run.changes.join("; ")]] : []), ...flat(run.recipe, "")]);
}

/** The recipe of one run, or every key in which those of several differ. */
function recipes() {
  const all = runs.map(settingsOf);
  const rows = distinct(all.flatMap((each) => [...each.keys()]))
    .map((key) => [key, ...all.map((each) => each.get(key) ?? "–")])
    .filter((row) => !several || distinct(row.slice(1)).length > 1);
  return el("div.recipe", table(["Key", ...runs.map((run) => (several ? run.label : "Value"))], rows) || note("They are the same."));
}

/** A setting's line: the mean over its seeds, at the steps that all of them have. */
function meanOverSeeds({ label, runs: seeds }) {
  const own = seeds.map(({ place }) => runs[place]).filter((run) => run && has(run, comparison.metric));
  const curves = own.map((run) => column(run, comparison.metric)).map(({ steps, values }) => new Map(steps.map((step, i) => [step, values[i]])));
  const steps = [...(curves[0]?.keys() ?? [])].filter((step) => curves.every((each) => each.has(step)));
  const values = steps.map((step) => mean(curves.map((each) => each.get(step))));
  return { label: `${label} (${counted(own.length, "seed")})`, colour: own[0]?.colour, steps, values, points: true };
}

function ranking() {
  const { metric, lower_is_better, prompts, verdict, notes } = comparison, format = formatOf(metric);
  const rows = comparison.ranking.filter((each) => each.mean != null).map((setting, i) => {
    const used = setting.runs.filter((run) => run.value != null), steps = ordered(used.map((run) => run.step));
    const against = [changeIn(format)(setting.difference), setting.low != null && ` (${interval(setting, format)})`];
    return [
      `${i + 1}. ${setting.label}`,
      el("b", format(setting.mean)),
      used.map((run) => format(run.value)).join(", "),
      distinct([steps[0], steps.at(-1)]).map(whole).join(" to "),
      i ? against : "–",
      !i ? el("b.up", "best") : setting.is_worse ? el("b.down", "worse") : "cannot be told from the best",
    ];
  });
  const leftOut = comparison.ranking.flatMap((each) => each.runs.filter((run) => run.left_out));
  const hasSeeds = comparison.ranking.some((each) => each.runs.length > 1);
  return section(
    "ranking",
    "Ranking",
    el("p.verdict", verdict),
    note(`By ${metric}, ${lower_is_better ? "lowest" : "highest"} first${prompts ? `, paired on ${whole(prompts)} prompts` : ""}. `, notes.join(" ")),
    table(["Setting", "Mean", "Each seed", "Step", "Against the best (95%)", ""], rows),
    leftOut.map((run) => note(`Left out: ${runs[run.place]?.label ?? run.folder}. ${run.left_out}.`)),
    hasSeeds && chart(`${metric}, mean over seeds`, comparison.ranking.map(meanOverSeeds), { format }),
  );
}

function comparedRuns() {
  const keys = distinct(comparison.ranking.flatMap((each) => Object.keys(each.keys)));
  const rows = runs.map((run) => [marked(run), run.name, el(`span.state.${toneOf(run)}`, standing(run))]);
  const differing = keys.length ? `They differ in ${keys.join(", ")}.` : "They have the same settings, apart from seeds.";
  return el("header", el("h1", `${runs.length} runs`), el("p.differing", differing), table(["Run", "Name", "Status"], rows), folded("Where the recipes differ", recipes));
}

const eachRun = () => section("runs", "Each run", runs.map((run) => [el("h3", marked(run)), factsOf(run), tilesOf(run)]));
