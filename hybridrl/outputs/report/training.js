// The curves of training, and those of every other metric.

const IMPLICIT = "Under DPO, beta times the log-probability gained since step 0. Of a reward model, its score.";
const OF_PAIRS = [
  ["Pairs right", "pair_accuracy", { format: percent, text: "The chosen reply has the higher reward. Chance is 50%." }],
  ["Margin", "margin", { zero: true, text: "The chosen reply's reward less the rejected one's." }],
  ["Reward of chosen replies", "chosen_reward", { text: IMPLICIT }],
  ["Reward of rejected replies", "rejected_reward"],
];
// A policy gradient's loss says nothing of its progress, so it is drawn only if it broke.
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
  ["Loss", "loss", { among: runs.filter((run) => !run.supervised && gapsOf(run, "loss").count) }],
  ["Gradient norm", "grad_norm", { zero: true }],
  ["Gap between sampler and trainer", "logprob_gap", { zero: true }],
  ["Sampled tokens a step", "tokens/sampled", { zero: true }],
  ["KL to the initial model", "kl"],
  ["Staleness, in steps", "staleness/mean", { zero: true }],
];

/** These have no value in many a healthy run. */
const OPTIONAL = ["reward/correct", "tools/error_share"];

function training() {
  const isThinned = runs.some((run) => [run, run.trunk ?? run].some((each) => Object.values(each.columns).some((own) => own[2])));
  const hint = [
    lastStep >= 30 && "A thin line has the logged values, and a thick one over it their mean.",
    isThinned && "A long curve holds only some steps, its highs and lows among them. metrics.jsonl has all.",
    "To zoom all charts, drag, pinch, or press + and − on one.",
  ];
  const isStale = runs.some((run) => column(run, "staleness/mean").values.some(Boolean));
  const isShown = (name) => (name === "staleness/mean" ? isStale : !OPTIONAL.includes(name) || runs.some((run) => has(run, name)));
  const charts = CURVES.filter(([, name]) => isShown(name)).map((each) => curve(...each));
  return section("curves", "Training", note(charts.some(Boolean) ? hint.filter(Boolean).join(" ") : "No step has been logged."), grid(charts));
}

function otherMetrics() {
  const isDrawn = (name) => name === runs[0].reward || (name !== "loss" && CURVES.some((each) => each[1] === name));
  const names = namesOf(runs).filter((name) => !isDrawn(name)).sort();
  const empty = names.filter((name) => !runs.some((run) => has(run, name)));
  const draw = (name) => !empty.includes(name) && curve(name, name, { format: name.endsWith("_bytes") ? bytes : number });
  return el("div", grid(names.map(draw)), empty.length > 0 && note(`These never had a finite value: ${empty.join(", ")}.`));
}
