// Each evaluation set's curves, and what has changed on it since the run began.

const SHARES = {
  answered: "Format: a readable answer",
  accuracy_if_answered: "Correctness, where both steps gave an answer",
};

function heldOutCharts(name) {
  const tested = runs.filter((run) => run.held_out.includes(name));
  const losses = distinct(tested.map(lossOf)).map((title) => [title, "loss", { among: tested.filter((run) => lossOf(run) === title) }]);
  return [...losses, ...OF_PAIRS].map(([title, key, options]) => curve(title, `eval/${name}/${key}`, options));
}

function verdictOn({ before, after, low, high }) {
  if (before === after) return "no change";
  return low > 0 ? el("b.up", "rose") : high < 0 ? el("b.down", "fell") : "within the noise";
}

function evaluation(name) {
  const measure = runs.some((run) => run.measures[name] === "score") ? "score" : "accuracy";
  const key = `eval/${name}/${measure}`, format = formatOf(key), title = MEASURES[measure];
  const tested = runs.filter((run) => Object.hasOwn(run.evaluations, name));
  const lines = (label, make) => tested.flatMap((run) => linesOf(run, label, (own) => ({ points: true, ...make(own) })));
  const accuracy = lines("with its 95% interval", (run) => ({ ...column(run, key), band: ["low", "high"].map((side) => column(run, `${key}_${side}`)) }));
  const answered = lines("responses with a readable answer", (run) => {
    const { steps, values } = column(run, `eval/${name}/no_answer`);
    return { steps, values: values.map((share) => 1 - share) };
  });
  const changes = lines("with its paired 95% interval", (run) => {
    const found = Object.entries(run.evaluations?.[name] ?? {}).filter(([, each]) => each.accuracy);
    const from = (get) => ({ steps: [run.start, ...found.map(([step]) => +step)], values: [0, ...found.map(([, each]) => get(each.accuracy))] });
    return found.length ? { ...from((c) => c.after - c.before), band: [from((c) => c.low), from((c) => c.high)] } : {};
  });
  const rows = tested.flatMap((run) => {
    const [step, last] = Object.entries(run.evaluations[name]).at(-1) ?? [0, {}];
    return Object.entries(last).map(([share, change]) => {
      const show = share === "answered" ? percent : format, ends = `${show(change.before)} → ${show(change.after)}`;
      return [titled(SHARES[share] ?? title, run), verdictOn(change), ends, interval(change, show), whole(change.prompts), `${whole(run.start)} → ${whole(+step)}`];
    });
  });
  const inPoints = format === percent;
  return [
    el("h3", name),
    grid([
      ...heldOutCharts(name),
      chart(title, accuracy, { format }),
      chart(`Change since ${tested.some((run) => run.start) ? "the run began" : "step 0"}${inPoints ? ", in points" : ""}`, changes, {
        format: signed(inPoints ? (share) => String(+(100 * share).toFixed(1)) : number),
        zero: true,
      }),
      chart("Format", answered, { format: percent }),
    ]),
    table(["", "", "Before and after", "Change, paired 95%", "Prompts", "Steps"], rows),
  ];
}

function evaluations() {
  const names = distinct(runs.flatMap((run) => [...run.held_out, ...Object.keys(run.evaluations)]));
  const none = note("There is none yet. It needs data.eval or data.eval_fraction.");
  return section("evaluation", "Evaluation", names.length ? names.map(evaluation) : none);
}
