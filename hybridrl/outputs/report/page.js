// The report's sections, from the runs that contents.py describes.

const { runs, written } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
runs.forEach((run, i) => {
  const twin = runs.some((other) => other !== run && other.name === run.name);
  Object.assign(run, { colour: colour(i), label: twin ? `${run.name} (${i + 1})` : run.name });
});

/** A long curve has `counts` and `extremes`, as curves.py says. */
function column(run, name) {
  const [first, values, thinned] = has(run, name) ? run.columns[name] : [[], []];
  return { steps: Array.isArray(first) ? first : values.map((_, i) => first + i), values, ...thinned };
}

function lookUp(run, name) {
  const { steps, values } = column(run, name);
  return new Map(steps.map((step, i) => [step, values[i]]));
}

/** The mean over all steps, where each value may stand for several. */
function overall({ values, counts }) {
  return counts ? mean(values.map((value, i) => value * counts[i])) / mean(counts) : mean(values);
}

const namesOf = (some) => [...new Set(some.flatMap((run) => Object.keys(run.columns)))];
const areShares = (name) => runs.every((r) => (column(r, name).extremes ?? column(r, name)).values.every((v) => v >= 0 && v <= 1));
const formatOf = (name) => (!name.endsWith("/score") && areShares(name) ? percent : number);
const has = (run, name) => Object.hasOwn(run.columns, name);
const distils = (run) => run.recipe.algorithm?.name === "distill";
const isRewarded = (run) => has(run, run.reward) || !(run.supervised || distils(run));
const lossOf = (run) => (run.supervised ? "Held-out loss" : "KL to the teacher");
const MEASURES = { accuracy: "Accuracy", score: "Score" };
const titled = (title, run) => (several ? `${title}: ${run.label}` : title);
const grid = (charts) => el("div.grid", charts);
const table = (head, rows) => {
  const cells = (tag, row) => el("tr", row.map((cell) => el(tag, cell)));
  return el("div.table", el("table", cells("th", head), rows.map((row) => cells("td", row))));
};

function section(id, title, ...children) {
  return Object.assign(el("section", el("h2", title), ...children), { id });
}

/** One metric: a line for each run, or for `options.among`. */
function curve(title, name, options) {
  const line = (run) => ({
    ...column(run, name ?? run.reward),
    label: several ? run.label : (name ?? run.reward),
    colour: run.colour,
    smooth: !name?.startsWith("eval/"),
    points: name?.startsWith("eval/"),
  });
  return chart(title, (options?.among ?? runs).map(line), options);
}

function overview(run) {
  const tile = (label, value, detail) => el("div.tile", el("span", label), el("b", value), el("span", detail));
  const trained = (label, name) => {
    const { values } = column(run, name), span = Math.max(1, Math.min(10, Math.floor(values.length / 2)));
    const ends = [values.slice(0, span), values.slice(-span)].map((part) => number(mean(part)));
    return tile(label, ends.join(" → "), `first and last ${span} steps`);
  };
  const heldOut = (label, name, format) => {
    const { steps, values } = column(run, name), ends = (all) => (all.length > 1 ? [all[0], all.at(-1)] : all);
    return has(run, name) && tile(label, ends(values).map(format).join(" → "), `step ${ends(steps).map(number).join(" → ")}`);
  };
  const step_s = overall(column(run, "time/step"));
  const tiles = [
    run.supervised && trained("Training loss", "loss"),
    distils(run) && trained("KL to the teacher", "teacher_kl"),
    isRewarded(run) && trained("Training reward", run.reward),
    ...run.held_out.flatMap((name) => [
      heldOut(`${lossOf(run)} on ${name}`, `eval/${name}/loss`, number),
      heldOut(`Pairs right on ${name}`, `eval/${name}/pair_accuracy`, percent),
    ]),
  ];
  for (const [name, changes] of Object.entries(run.evaluations)) {
    const key = `eval/${name}/${run.measures[name]}`, { steps, values } = column(run, key), format = formatOf(key);
    const change = changes[steps.at(-1)]?.accuracy;
    const shown = change ? [change.before, change.after] : [values.at(-1)];
    const detail = change ? `paired 95%: ${interval(change, format)}` : `at step ${steps.at(-1)}`;
    tiles.push(tile(`${MEASURES[run.measures[name]]} on ${name}`, shown.map(format).join(" → "), detail));
  }
  const speed = overall(column(run, run.supervised ? "tokens/total" : "tokens/sampled")) / step_s;
  tiles.push(tile("A step", seconds(step_s), `${number(speed || null)} ${run.supervised ? "" : "sampled "}tokens/s`));
  const { model, algorithm } = run.recipe, { devices, device_type, engine } = run.plan.choices ?? {};
  const facts = [
    `step ${number(run.step)}${run.plan.steps ? ` of ${number(run.plan.steps)}` : ""}`,
    has(run, "epoch") && `epoch ${number(column(run, "epoch").values.at(-1))}`,
    model?.path,
    algorithm?.name,
    devices && `${devices} × ${device_type}${run.recipe.rollout ? `, ${engine}` : ""}`,
  ];
  const header = el("header", el("h1", run.label), el("p.note", facts.filter(Boolean).join(" · ")));
  if (several) header.style.borderColor = run.colour;
  return [header, el("div.tiles", tiles)];
}

function diagnoses() {
  const finding = (run, { title, text, first_step, last_step, steps }) => {
    const now = last_step === run.step;
    const when = `${number(steps)} of steps ${number(first_step)} to ${number(last_step)}`;
    const head = [el("b", titled(title, run)), el("span.note", `${when}, ${now ? "still so" : "over"}`)];
    return el(now ? "div.finding.now" : "div.finding", el("div", head), el("p", text));
  };
  const ofRun = (run) =>
    run.findings.length
      ? run.findings.map((each) => finding(run, each))
      : el("div.finding.none", titled("Nothing was diagnosed", run));
  return section("diagnoses", "Diagnoses", runs.flatMap(ofRun));
}

const IMPLICIT = "Under DPO, beta times the log-probability gained since step 0. Of a reward model, its score.";
const OF_PAIRS = [
  ["Pairs right", "pair_accuracy", { format: percent, note: "The chosen reply has the higher reward. Chance is 50%." }],
  ["Margin", "margin", { zero: true, note: "The chosen reply's reward less the rejected one's." }],
  ["Reward of chosen replies", "chosen_reward", { note: IMPLICIT }],
  ["Reward of rejected replies", "rejected_reward"],
];
// A policy gradient's loss says nothing of its progress.
const supervised = runs.filter((run) => run.supervised);
const OF_ROWS = [
  ["Loss", "loss"],
  ...OF_PAIRS,
  ["Entropy on trained tokens, in nats", "entropy", { zero: true }],
  ["Learning rate", "lr", { zero: true }],
].map(([title, name, options]) => [title, name, { ...options, among: supervised }]);

const CURVES = [
  ...(supervised.length ? OF_ROWS : []),
  ["KL to the teacher, in nats a token", "teacher_kl", { zero: true }],
  ["Divergence over the teacher's top k", "teacher_divergence", { zero: true }],
  ["Reward", null],
  runs.some((run) => run.graded)
    ? ["Score of the reward's main part", "reward/score"]
    : ["Right answers", "reward/correct", { format: formatOf("reward/correct") }],
  ["Response length, in tokens", "response/length", { zero: true }],
  ["Responses cut off", "response/truncated", { format: percent, zero: true }],
  ["Turns of the model in a response", "response/turns", { zero: true }],
  ["Tool calls in a response", "tools/calls", { zero: true }],
  ["Tool calls that failed", "tools/error_share", { format: percent, zero: true }],
  ["Groups with no signal", "groups/no_signal", { format: percent, zero: true }],
  ["Entropy, in nats a token", "sampler_entropy", { zero: true }],
  ["Gradient norm", "grad_norm", { zero: true }],
  ["Gap between sampler and trainer", "logprob_gap", { zero: true }],
  ["Sampled tokens a step", "tokens/sampled", { zero: true }],
  ["KL to the initial model", "kl"],
  ["Staleness, in steps", "staleness/mean", { zero: true }],
];

function curves() {
  const thinned = runs.some((run) => column(run, "step").counts);
  const faint = thinned ? "the lowest and highest step of each stretch" : "every step";
  const hint = `A faint line has ${faint}, and the solid one its moving mean. Drag to zoom.`;
  const stale = runs.some((run) => column(run, "staleness/mean").values.some(Boolean));
  const shown = CURVES.filter(([, name]) => stale || name !== "staleness/mean");
  return section("curves", "Training", el("p.note", hint), grid(shown.map((each) => curve(...each))));
}

function interval({ low, high }, format) {
  const [show, unit] = format === percent ? [(v) => (100 * v).toFixed(1), " points"] : [number, ""];
  return `${signed(show)(low)} to ${signed(show)(high)}${unit}`;
}

const SHARES = {
  answered: "Format: a readable answer",
  accuracy_if_answered: "Correctness, where both steps gave an answer",
};

function heldOutCharts(name) {
  const tested = runs.filter((run) => run.held_out.includes(name));
  const losses = [...new Set(tested.map(lossOf))].map((title) => [title, "loss", { among: tested.filter((run) => lossOf(run) === title) }]);
  return [...losses, ...OF_PAIRS].map(([title, key, options]) => curve(title, `eval/${name}/${key}`, options));
}

function evaluation(name) {
  const measure = runs.some((run) => run.measures[name] === "score") ? "score" : "accuracy";
  const key = `eval/${name}/${measure}`, format = formatOf(key), title = MEASURES[measure];
  const tested = runs.filter((run) => Object.hasOwn(run.evaluations, name));
  const lines = (label, make) =>
    tested.map((run) => ({ label: several ? run.label : label, colour: run.colour, points: true, ...make(run) }));
  const accuracy = lines("with its 95% interval", (run) => {
    const { steps, values, extremes } = column(run, key);
    const edge = (side) => ((at) => steps.map((step) => at.get(step) ?? null))(lookUp(run, `${key}_${side}`));
    return { steps, values, extremes, low: edge("low"), high: edge("high") };
  });
  const answered = lines("responses with a readable answer", (run) => {
    const rest = ({ steps, values }) => ({ steps, values: values.map((share) => 1 - share) });
    const missing = column(run, `eval/${name}/no_answer`);
    return { ...rest(missing), extremes: missing.extremes && rest(missing.extremes) };
  });
  const changes = lines("with its paired 95% interval", (run) => {
    const found = Object.entries(run.evaluations[name]).filter(([, each]) => each.accuracy);
    const from = (get) => (found.length ? [0, ...found.map((each) => get(each[1].accuracy, each[0]))] : []);
    const [low, high] = [from((c) => c.low), from((c) => c.high)];
    return { steps: from((_, step) => +step), values: from((c) => c.after - c.before), low, high };
  });
  const rows = tested.flatMap((run) => {
    const [step, last] = Object.entries(run.evaluations[name]).at(-1) ?? [0, {}];
    return Object.entries(last).map(([share, change]) => {
      const show = share === "answered" ? percent : format;
      const verdict = change.low > 0 ? el("b.up", "rose") : change.high < 0 ? el("b.down", "fell") : "unclear";
      const ends = `${show(change.before)} → ${show(change.after)}`;
      return [titled(SHARES[share] ?? title, run), verdict, ends, interval(change, show), number(change.prompts), `0 → ${number(+step)}`];
    });
  });
  return [
    el("h3", name),
    grid([
      ...heldOutCharts(name),
      chart(title, accuracy, { format }),
      chart(`Change in ${measure} since step 0`, changes, { format: signed(format), zero: true }),
      chart("Format", answered, { format: percent }),
    ]),
    rows.length > 0 && table(["", "", "Before and after", "Change, paired 95%", "Prompts", "Steps"], rows),
  ];
}

function evaluations() {
  const names = [...new Set(runs.flatMap((run) => [...run.held_out, ...Object.keys(run.evaluations)]))];
  const none = el("p.note", "There is none yet. It needs data.eval or data.eval_fraction.");
  return section("evaluation", "Evaluation", names.length ? names.flatMap(evaluation) : none);
}

function time(run) {
  const { steps, values, counts } = column(run, "time/step"), span = spanFor(steps.length);
  const phases = ["generate", "train", "reshard", "annotate"].map((name) => {
    const at = lookUp(run, `time/${name}`);
    return [name, steps.map((step) => at.get(step) ?? 0)];
  });
  const rest = values.map((whole, i) => Math.max(0, phases.reduce((left, [, own]) => left - own[i], whole)));
  let below = steps.map(() => 0);
  const layers = [...phases, ["other", rest]].map(([name, own], i) => {
    const share = overall({ values: own, counts }) / overall({ values, counts });
    const shown = smoothed(own, span), label = `${name} (${percent(share)})`;
    below = below.map((height, at) => height + shown[at]);
    return { label, colour: i < 4 ? colour(i) : GREY, steps, values: below, shown, filled: true };
  });
  const seen = layers.filter(({ shown }) => mean(shown) >= mean(values) / 1000).reverse();
  const apart = column(run, "time/evaluate");
  const note = apart.values.length ? `An evaluation takes a further ${seconds(overall(apart))}.` : null;
  return chart(titled("Where a step's time goes", run), seen, { format: seconds, zero: true, note });
}

function memory(run) {
  const { plan } = run, steps = [1, Math.max(2, run.step)];
  const level = (label, size, hue = GREY) => ({ label, colour: hue, steps, values: size ? [size, size] : [], dashed: true });
  const measured = (label, name, i) => ({ label, colour: colour(i), ...column(run, name) });
  const onDevices = namesOf([run]).filter((name) => /^memory\/.*\/device_peak_bytes$/.test(name));
  const device = [
    ...onDevices.map((name, i) => measured(name.split("/")[1], name, i)),
    level("planned, for all of them", plan.peak_bytes_per_device),
    level("the device", plan.hardware?.device_bytes, colour(4)),
  ];
  const host = [
    measured("after each step", "memory/all/host_bytes", 0),
    measured("each process's peak so far", "memory/all/host_peak_bytes", 1),
    level("planned", plan.host_bytes),
  ];
  const options = { format: bytes, zero: true };
  const note = "Resident memory, summed over driver and workers. Shared pages count once for each.";
  return [
    onDevices.length > 0 && chart(titled("Peak of tensors on the fullest GPU", run), device, options),
    chart(titled("Host memory", run), host, { ...options, note }),
  ];
}

function withImages(text, images = {}) {
  const shown = (part) => Object.assign(el("img"), { src: images[part], alt: part, title: part });
  return text.split(/(<image \d+x\d+ [0-9a-f]{24}>)/).map((part, i) => (i % 2 && images[part] ? shown(part) : part));
}

/** In the log of a supervised run, a chosen reply has reward 1, a rejected one 0, and any other none. */
function response(run, each, images) {
  const side = run.supervised && each.reward != null && (each.reward ? "chosen" : "rejected");
  const lean = side ? each.reward - 0.5 : each.advantage;
  const tone = lean > 0 ? "up" : lean < 0 ? "down" : "flat";
  const flags = [each.finish_reason === "length" ? "cut off" : each.finish_reason, each.status];
  const head = el(
    "div.scores",
    side && el(`b.${tone}`, side),
    isRewarded(run) && el("span", "reward ", el("b", number(each.reward))),
    !run.supervised && el("span", "advantage ", el(`b.${tone}`, signed(number)(each.advantage))),
    el("span.note", `${number(each.tokens)} token${each.tokens === 1 ? "" : "s"}`),
    flags.filter((flag) => flag && flag !== "stop" && flag !== "ok").map((flag) => el("span.flag", flag)),
  );
  const turn = ({ role, text, name, error, reward }) => {
    const label = [role, name, error && "failed", reward != null && `reward ${number(reward)}`].filter(Boolean).join(" · ");
    return el(role === "assistant" ? "div.turn" : "div.turn.observed", (each.calls || each.turns.length > 1) && el("small", label), withImages(text, images));
  };
  return el(`article.${tone}`, head, el("div.text", each.calls ? tree(each, turn) : each.turns.map(turn)));
}

// A call that goes on from another stands below it. One that forks is set in, before that.
function tree({ calls, count }, turn) {
  const children = (parent) => calls.flatMap((call, i) => (call.after === parent ? [i] : []));
  const branch = (i) => {
    const { after, reused, continues, turns } = calls[i];
    const from = after == null ? "" : continues ? `, after call ${after + 1}` : `, forks from call ${after + 1} at token ${number(reused)}`;
    const next = children(i).findLast((child) => calls[child].continues);
    const forks = children(i).filter((child) => child !== next);
    return [
      el("div.call", el("b", `call ${i + 1}${from}`), turns.map(turn)),
      ...forks.map((child) => el("div.fork", branch(child))),
      ...(next === undefined ? [] : branch(next)),
    ];
  };
  const more = count > calls.length && el("small", `${count - calls.length} more calls are in rollouts/.`);
  return [...children(null).map((root) => el("div.root", branch(root))), more];
}

function groups() {
  const logged = runs.filter((run) => Object.keys(run.rollouts).length);
  const [title, none, hint] = supervised.length === runs.length
    ? ["Trained rows", "No rows were logged.", "The first rows of some steps. Their replies are the data's."]
    : ["Groups", "No rollouts were logged.", "The first groups of some steps, best response first."];
  if (!logged.length) return section("groups", title, el("p.note", none));
  const [ofRun, ofStep, ofGroup] = ["run", "step", "group"].map((name) => Object.assign(el("select"), { name, ariaLabel: name }));
  const view = el("div");
  const offer = (select, options) => select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  const chosen = () => logged[ofRun.value].rollouts[ofStep.value];
  ofGroup.onchange = () => {
    const group = chosen()[ofGroup.value];
    if (!group) return view.replaceChildren();
    const prompt = group.prompt.map(({ role, text }) => el("div.turn", el("small", role), withImages(text, group.images)));
    const best = [...group.responses].sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
    view.replaceChildren(el("div.prompt.text", prompt), el("div.responses", best.map((each) => response(logged[ofRun.value], each, group.images))));
  };
  ofStep.onchange = () => {
    const rewardOf = (group) => mean(group.responses.map((each) => each.reward).filter((r) => r != null));
    const run = logged[ofRun.value], reward = (g) => (isRewarded(run) ? `, reward ${number(rewardOf(g))}` : "");
    offer(ofGroup, chosen().map((g, i) => [i, `${run.supervised ? "row" : "group"} ${g.number}, ${g.source}${reward(g)}`]));
    ofGroup.selectedIndex = Math.max(0, chosen().findIndex((g) => g.responses.some((each) => each.advantage)));
    ofGroup.onchange();
  };
  ofRun.onchange = () => {
    offer(ofStep, Object.keys(logged[ofRun.value].rollouts).reverse().map((step) => [step, `step ${step}`]));
    ofStep.onchange();
  };
  offer(ofRun, logged.map((run, i) => [i, run.label]));
  ofRun.onchange();
  const note = el("p.note", `${hint} The folder rollouts/ has the rest.`);
  return section("groups", title, note, el("div.choices", several && ofRun, ofStep, ofGroup), view);
}

function everythingElse() {
  const shown = new Set(["step", "reward/mean", ...CURVES.map(([, name]) => name)]);
  const others = el("details", el("summary", "Every other metric"));
  const draw = (name) => curve(name, name, { format: name.endsWith("_bytes") ? bytes : number });
  const fill = () => others.append(grid(namesOf(runs).filter((name) => !shown.has(name)).sort().map(draw)));
  others.addEventListener("toggle", fill, { once: true });

  const flat = (value, key) =>
    value?.constructor === Object
      ? Object.entries(value).flatMap(([name, inner]) => flat(inner, key ? `${key}.${name}` : name))
      : [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  const changed = (run) => (run.changes.length ? [["Changed on resume", run.changes.join("; ")]] : []);
  const recipes = runs.map((run) => new Map([...changed(run), ...flat(run.recipe, "")]));
  const rows = [...new Set(recipes.flatMap((recipe) => [...recipe.keys()]))]
    .map((key) => [key, ...recipes.map((recipe) => recipe.get(key) ?? "–")])
    .filter((row) => !several || new Set(row.slice(1)).size > 1);
  const title = el("summary", several ? "Where the recipes differ" : "The recipe");
  const settings = el("details.recipe", title, table(["Key", ...runs.map((run) => run.label)], rows));
  settings.open = several;
  return section("more", "More", others, settings);
}

document.title = `${runs.map((run) => run.label).join(", ")} · hybridrl`;
document.querySelector("main").append(
  ...runs.flatMap(overview),
  diagnoses(),
  curves(),
  evaluations(),
  section("resources", "Time and memory", grid(runs.flatMap((run) => [time(run), ...memory(run)]))),
  groups(),
  everythingElse(),
  el("p.note", `Written by hybridrl, ${written}.`),
);
