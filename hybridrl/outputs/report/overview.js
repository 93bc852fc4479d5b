// How each run stands, its main figures, and what was diagnosed.

const STATES = { going: "Going", finished: "Finished", stopped: "Stopped", failed: "Failed", killed: "Killed" };
const writtenAt = new Date(1000 * written).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
const stateOf = (run) => run.status?.state ?? "unknown";

/** A run that is killed cannot say so in its page. Its silence does. */
function silence(run) {
  const slowest = sum(["time/step", "time/evaluate"].map((name) => peakOf(column(run, name)) ?? 0));
  // The longer a run, the less often it writes its page.
  const patience = 600 + 3 * slowest + run.step / 10, silent = Date.now() / 1000 - written;
  return stateOf(run) === "going" && silent > patience && (silent < 7200 ? counted(Math.round(silent / 60), "minute") : counted(Math.round(silent / 3600), "hour"));
}

function standing(run) {
  const { state, step = run.step, reason } = run.status ?? {};
  const where = `at step ${whole(step)}${run.plan.steps > step && !reason ? ` of ${whole(run.plan.steps)}` : ""}`;
  if (!state) return `The log ends ${where}. This run is from a release that did not record how it ended.`;
  const silent = silence(run);
  if (silent) return `No news for ${silent}: it was going ${where}, and may have been killed. "hybridrl report" will tell.`;
  return `${state === "failed" ? "Failed. Stopped" : STATES[state]} ${where}${state === "going" ? `, as of ${writtenAt}` : ""}${reason ? `: ${reason}` : ""}`;
}

const toneOf = (run) => (silence(run) ? "stopped" : stateOf(run));
const statusOf = (run) => set(el(`p.status.${toneOf(run)}`, standing(run)), { role: "status" });

function tilesOf(run) {
  const tile = (label, value, detail) => el("div.tile", el("span", label), el("b", value), el("span", detail));
  const trained = (label, name) => {
    const { steps, values, gaps, broken } = column(run, name), span = Math.max(1, Math.min(10, Math.floor(values.length / 2)));
    const [first, last] = [values.slice(0, span), values.slice(-span)].map((part) => number(mean(part)));
    if (broken && gaps.at(-1) > (steps.at(-1) ?? -1)) return tile(label, `${first} → not finite`, `at step ${whole(gaps.at(-1))}`);
    return tile(label, `${first} → ${last}`, span > 1 ? `means of the first and last ${span} steps` : "first and last step");
  };
  const heldOut = (label, name, format) => {
    const { steps, values, gaps } = column(run, name), ends = ordered([...steps, ...gaps]).filter((_, i, all) => !i || i === all.length - 1);
    const shown = ends.map((step) => format(values[steps.indexOf(step)] ?? "not finite"));
    return has(run, name) && tile(label, shown.join(" → "), `step ${ends.map(whole).join(" → ")}`);
  };
  const tested = Object.entries(run.evaluations).map(([name, changes]) => {
    const key = `eval/${name}/${run.measures[name]}`, format = formatOf(key), { steps, values } = column(run, key);
    const change = changes[steps.at(-1)]?.accuracy, at = `at step ${whole(steps.at(-1))}`;
    const shown = change ? [change.before, change.after] : [values.at(-1)];
    const detail = change ? `${steps.at(-1) === run.step ? "" : `${at}, `}paired 95%: ${interval(change, format)}` : at;
    return tile(`${MEASURES[run.measures[name]]} on ${name}`, shown.map(format).join(" → "), detail);
  });
  const step_s = meanOf(column(run, "time/step"));
  const speed = meanOf(column(run, run.supervised ? "tokens/total" : "tokens/sampled")) / step_s;
  return el(
    "div.tiles",
    run.supervised && trained("Training loss", "loss"),
    distils(run) && trained("KL to the teacher", "teacher_kl"),
    isRewarded(run) && trained("Training reward", run.reward),
    run.held_out.map((name) => [
      heldOut(`${lossOf(run)} on ${name}`, `eval/${name}/loss`, number),
      heldOut(`Pairs right on ${name}`, `eval/${name}/pair_accuracy`, percent),
    ]),
    tested,
    tile("A step, on average", seconds(step_s), `${number(speed || null)} ${run.supervised ? "" : "sampled "}tokens/s`),
  );
}

function factsOf(run) {
  const { model, algorithm } = run.recipe, { devices, device_type, engine } = run.plan.choices ?? {};
  const facts = [
    several && run.name,
    model?.path,
    algorithm?.name,
    has(run, "epoch") && `epoch ${number(column(run, "epoch").values.at(-1))}`,
    devices && `${devices} × ${device_type}${run.recipe.rollout && engine ? `, ${engine}` : ""}`,
    run.origin && `${run.trunk ? "branched from" : "took the weights of"} ${run.origin.run} at step ${whole(run.origin.step)}`,
  ];
  return note(facts.filter(Boolean).join(" · "));
}

const overview = (run) => el("header", el("h1", run.label), statusOf(run), factsOf(run), tilesOf(run));

/** In how many steps something held, and whether it still does. */
function heldWhen(run, { first_step, last_step, steps }) {
  const [first, last] = [first_step, last_step].map(whole);
  const span = steps === 1 ? `At step ${first}` : steps > last_step - first_step ? `From step ${first} to ${last}` : `In ${whole(steps)} steps between ${first} and ${last}`;
  return `${span}, ${last_step < run.step ? "and not since" : "which is the latest"}.`;
}

function findingsOf(run) {
  const broken = Object.entries(run.gaps).filter(([name]) => alwaysHasAValue(name));
  const notFinite = broken.map(([name, { steps, count }]) => ({
    title: `${name} was not finite`, first_step: steps[0], last_step: steps.at(-1), steps: count,
  }));
  return [...notFinite, ...run.findings];
}

function diagnoses() {
  const finding = (run, each) => {
    const head = el("div", el("b", titled(each.title, run)), el("span.note", heldWhen(run, each)));
    return el(each.last_step < run.step ? "div.finding" : "div.finding.now", head, each.text && el("p", each.text));
  };
  const found = runs.flatMap((run) => findingsOf(run).map((each) => finding(run, each)));
  if (found.length) return section("diagnoses", "Diagnoses", found);
  const isWell = runs.every((run) => ["going", "finished"].includes(toneOf(run)));
  const none = isWell ? el("div.finding.none", "Nothing was diagnosed") : el("div.finding", "The logged steps give no diagnosis.");
  return section("diagnoses", "Diagnoses", none);
}
