// The runs, as contents.py describes them, and how to read their metrics.

const { runs, comparison, written } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
runs.forEach((run, i) => set(run, { colour: colour(i), label: run.name }));
for (const setting of comparison?.ranking ?? []) {
  for (const { place, seed } of setting.runs.filter((each) => each.place != null)) {
    runs[place].label = setting.runs.length > 1 ? `${setting.label}, seed ${seed}` : setting.label;
  }
}

const has = (run, name) => Object.hasOwn(run.columns, name);
const gapsOf = (run, name) => (Object.hasOwn(run.gaps, name) ? run.gaps[name] : { steps: [], count: 0 });

/** The log has null for a value that is not finite, and for none. These metrics always have one. */
const alwaysHasAValue = (name) => /(^|[/_])(loss|grad_norm)$/.test(name) && !name.includes("parts/");

/** A long curve also has `count`, `mean` and `stretches`, as curves.py says. */
function column(run, name) {
  const [first, values, thinned] = has(run, name) ? run.columns[name] : [[], []];
  const steps = Array.isArray(first) ? first : values.map((_, i) => first + i);
  return { steps, values, gaps: gapsOf(run, name).steps, broken: alwaysHasAValue(name), ...thinned };
}

const meanOf = ({ values, mean: ofAll }) => ofAll ?? mean(values);
const totalOf = (curve) => meanOf(curve) * (curve.count ?? curve.values.length);
const peakOf = ({ values }) => (values.length ? values.reduce((a, b) => Math.max(a, b)) : null);

const namesOf = (some) => distinct(some.flatMap((run) => [...Object.keys(run.columns), ...Object.keys(run.gaps)]));
const areShares = (name) => runs.every((run) => column(run, name).values.every((value) => value >= 0 && value <= 1));
const formatOf = (name) => (/\/(accuracy|correct)$/.test(name) && areShares(name) ? percent : number);
const distils = (run) => run.recipe.algorithm?.name === "distill";
const isRewarded = (run) => has(run, run.reward) || !(run.supervised || distils(run));
const lossOf = (run) => (run.supervised ? "Held-out loss" : "KL to the teacher");
const titled = (title, run) => (several ? `${title}: ${run.label}` : title);
const MEASURES = { accuracy: "Accuracy", score: "Score" };

/** A run's line, as `make` draws it from the run's metrics, and before that its trunk's. */
function linesOf(run, label, make) {
  const own = { label: several ? run.label : label, colour: run.colour, ...make(run) };
  if (!run.trunk || runs.some((other) => other.folder === run.origin.run)) return [own];
  return [{ ...make(run.trunk), label: titled("trunk", run), colour: GREY }, own];
}

const lastStep = Math.max(1, ...runs.map((run) => Math.max(run.step, run.start)));
