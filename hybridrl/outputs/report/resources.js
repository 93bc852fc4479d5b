// Time and memory, as measured and as the plan predicted them.

const PHASES = ["generate", "train", "reshard", "annotate"];
const SLACK = 0.15;

function timeChart(run) {
  const step = column(run, "time/step"), predicted = run.plan.predictions?.seconds?.find((row) => row.phase === "step");
  const phases = PHASES.map((name, i) => {
    const own = column(run, `time/${name}`), share = totalOf(own) / totalOf(step);
    return share >= 0.001 ? { ...own, label: `${name} (${percent(share)} overall)`, colour: colour(i + 1) } : {};
  });
  const lines = [{ ...step, label: "the step", colour: colour(0) }, ...phases, { label: "predicted", colour: GREY, level: predicted?.predicted }];
  const apart = column(run, "time/evaluate");
  const text = apart.values.length > 0 && `An evaluation takes a further ${seconds(meanOf(apart))}, on average.`;
  return chart(titled("Where a step's time goes", run), lines, { format: seconds, zero: true, text });
}

const processesOf = (run) => distinct(namesOf([run]).flatMap((name) => name.match(/^memory\/(?!all\/)(.+)\/\w+_bytes$/)?.[1] ?? []));

function memoryCharts(run) {
  const { plan } = run, options = { format: bytes, zero: true };
  const each = (kind) => processesOf(run).map((name, i) => ({ ...column(run, `memory/${name}/${kind}`), label: name, colour: colour(i + 1) }));
  const device = [
    ...each("device_peak_bytes"),
    { label: "planned, for all of them", colour: GREY, level: plan.peak_bytes_per_device },
    { label: "the device", colour: RED, level: plan.hardware?.device_bytes },
  ];
  const host = [
    { ...column(run, "memory/all/host_bytes"), label: "all processes", colour: colour(0) },
    ...each("host_bytes"),
    { label: "planned", colour: GREY, level: plan.host_bytes },
  ];
  return [
    chart(titled("Peak of tensors on the fullest GPU", run), device, options),
    chart(titled("Host memory after each step", run), host, { ...options, text: "Resident memory. Shared pages count once for each process." }),
  ];
}

function inTime(measured, { predicted, low, high }) {
  if (measured >= low && measured <= high) return "within the range";
  const times = (ratio) => (Number.isFinite(ratio) ? `${+ratio.toPrecision(2)} times ` : "");
  return measured > high ? el("b.down", `${times(measured / predicted)}slower than predicted`) : el("b", `${times(predicted / measured)}faster than predicted`);
}

function inSize(measured, { predicted }, more = "b.down") {
  const excess = measured / predicted - 1, share = `${Math.round(100 * Math.abs(excess))}%`;
  return Math.abs(excess) <= SLACK ? "as predicted" : excess > 0 ? el(more, `${share} more than predicted`) : el("b", `${share} less than predicted`);
}

/** An older plan predicts only the host's memory in a form that a metric measures. */
function againstThePlan(run) {
  const old = { bytes: [{ phase: "host", metric: "memory/all/host_peak_bytes", predicted: run.plan.host_bytes }] };
  const { seconds: times = [], bytes: sizes = [], tokens, caveat } = run.plan.predictions ?? old;
  const logged = (rows) => rows.filter((row) => row?.predicted && has(run, row.metric));
  const median = (row) => run.medians[row.metric], peak = (row) => peakOf(column(run, row.metric));
  const rows = [
    ...logged(times).map((row) => {
      const predicted = `${seconds(row.predicted)} (${number(row.low)} to ${number(row.high)})`;
      return [`Time: ${row.phase}`, predicted, seconds(median(row)), inTime(median(row), row)];
    }),
    ...logged([tokens]).map((row) => ["Tokens a step", whole(row.predicted), whole(median(row)), inSize(median(row), row, "b")]),
    ...logged(sizes).map((row) => [`Memory: ${row.phase}`, bytes(row.predicted), bytes(peak(row)), inSize(peak(row), row)]),
  ];
  const how = times.length ? "A measured time is the median step's, and memory is the peak." : "Memory is the peak. This run's plan predicts no time.";
  return rows.length > 0 && el("div.plan", table([titled("Against the plan", run), "Predicted", "Measured", ""], rows), note(how, " ", caveat));
}

function partsOfMemory(run) {
  const peak = (name, kind) => peakOf(column(run, `memory/${name}/${kind}`));
  const onGpus = processesOf(run).some((name) => peak(name, "device_peak_bytes") != null);
  const kinds = onGpus ? ["host_peak_bytes", "device_peak_bytes"] : ["host_peak_bytes"];
  const measured = processesOf(run).map((name) => [name, ...kinds.map((kind) => bytes(peak(name, kind)))]);
  const phases = (run.plan.placements ?? []).flatMap(({ phases }) => Object.entries(phases));
  const [phase, tensors = {}] = phases.sort(([, a], [, b]) => sum(Object.values(b)) - sum(Object.values(a)))[0] ?? [];
  const parts = (sizes) => Object.entries(sizes).map(([name, size]) => size > 0 && [name.replaceAll("_", " "), bytes(size)]);
  return el(
    "div.parts",
    table([titled("Largest process of each kind", run), "Host peak", "GPU peak"].slice(0, kinds.length + 1), measured),
    table([`On the fullest device, in ${phase}`, "Planned"], parts(tensors)),
    table(["On the hosts", "Planned"], parts(run.plan.host ?? {})),
  );
}

function resources() {
  const charts = grid(runs.map((run) => [timeChart(run), memoryCharts(run)]));
  const parts = several ? folded("Memory by process", () => el("div", runs.map(partsOfMemory))) : partsOfMemory(runs[0]);
  return section("resources", "Time and memory", charts, runs.map(againstThePlan), parts);
}
