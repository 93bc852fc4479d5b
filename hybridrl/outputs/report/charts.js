// Charts. uPlot draws them. A key gives logged values, and calls a mean a mean.

/** The place in `steps` of the one that is nearest to `step`. */
function nearest(steps, step) {
  let low = 0, high = steps.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

const ordered = (steps) => distinct(steps).sort((a, b) => a - b);

/** A line's means, each with the first and last step that it covers, and the step where it is drawn. */
function trendOf({ steps, values, stretches }) {
  if (stretches) return stretches.map(([first, last, value]) => ({ first, last, value, step: Math.round((first + last) / 2) }));
  const half = Math.max(2, Math.round(values.length / 100));
  return values.map((_, i) => {
    const from = Math.max(0, i - half), to = Math.min(values.length - 1, i + half);
    return { first: steps[from], last: steps[to], value: mean(values.slice(from, to + 1)), step: steps[i] };
  });
}

/** A line's entry in the key, and a function that makes it show a step. */
function keyOf(line, format) {
  const swatch = (kind) => {
    const node = el(`i.${kind}`);
    node.style.borderColor = line.colour;
    return node;
  };
  const [value, more, trend] = [el("b"), el("small"), el("span.trend")];
  const entry = el("span.key", el("span", swatch(line.level ? "dashed" : line.trend ? "thin" : "solid"), line.label, " ", value, " ", more), trend);
  const held = ordered([...line.steps, ...line.gaps]), middles = line.trend?.map((each) => each.step);
  const show = (step, isPointedAt) => {
    if (line.level) return void (value.textContent = format(line.level));
    const own = held[nearest(held, step)], at = nearest(line.steps, own);
    const isOutside = isPointedAt && (step < held[0] || step > held.at(-1));
    const isFinite = !isOutside && line.steps[at] === own;
    value.textContent = isOutside ? "–" : isFinite ? format(line.values[at]) : line.broken ? "not finite" : "no finite value";
    value.className = !isOutside && !isFinite && line.broken ? "down" : "";
    const edges = (line.band ?? []).map(({ steps, values }) => values[steps.indexOf(own)]);
    const band = isFinite && edges.length && !edges.includes(undefined) ? `(${edges.map(format).join(" to ")}) ` : "";
    more.textContent = band + (isOutside || own === step ? "" : `at step ${whole(own)}`);
    const near = isFinite && line.trend?.[nearest(middles, own)];
    const span = near && (several ? "mean " : `mean of steps ${whole(near.first)} to ${whole(near.last)} `);
    trend.replaceChildren(...(near ? [swatch("solid"), span, el("b", format(near.value))] : []));
  };
  return { entry, show };
}

/** A line is {label, colour} with a `level`, or with the fields of a `column`. It may be `smooth`,
 *  have `points`, or have a `band` of two columns. A chart of nothing but levels is left out. */
function chart(title, given, { format = number, zero = false, text } = {}) {
  const lines = given
    .map((line) => ({ steps: [], values: [], gaps: [], ...line }))
    .filter((line) => line.level || line.steps.length || line.gaps.length)
    .map((line) => ({ ...line, trend: line.smooth && line.values.length >= 30 ? trendOf(line) : null }));
  const held = ordered(lines.flatMap((line) => [...line.steps, ...line.gaps]));
  if (!held.length) return null;
  const ariaLabel = `${title}. Arrow keys read steps, plus and minus zoom, and 0 shows all.`;
  const holder = set(el("div.plot"), { tabIndex: 0, role: "application", ariaLabel });
  const keys = lines.map((line) => keyOf(line, format)), where = el("span.where");
  const legend = el("div.keys", keys.map((key) => key.entry));
  holder.onfocus = holder.onblur = () => (legend.ariaLive = document.activeElement === holder ? "polite" : null);
  const isBroken = lines.some((line) => line.broken && line.gaps.length);
  const notes = [text, isBroken && "A red mark is a value that was not finite."].filter(Boolean);
  const figure = el("figure", el("figcaption", title, where), holder, legend, notes.length > 0 && note(notes.join(" ")));

  let plot, zoom, shown;
  function follow() {
    const step = held[nearest(held, view.step ?? shownSteps()[1])], state = `${step} ${view.step == null}`;
    if (plot && zoom !== view.zoom) {
      const [min, max] = (zoom = view.zoom) ?? [held[0], held.at(-1)];
      plot.batch(() => plot.setScale("x", { min, max }));
    }
    plot?.setCursor({ left: view.step == null ? -10 : plot.valToPos(step, "x"), top: 0 }, false);
    if (state === shown) return;
    shown = state;
    where.textContent = `step ${whole(step)}`;
    for (const key of keys) key.show(step, view.step != null);
  }
  watchers.push(follow);
  follow();

  // Drawn when it first comes near the screen, so that charts which nobody looks at cost nothing.
  const size = () => ({ width: holder.clientWidth, height: holder.clientHeight });
  const start = () => {
    if (plot || !holder.clientWidth) return;
    plot = draw(holder, size(), lines, [held[0], held.at(-1)], format, zero);
    steer(plot, holder, held);
    new ResizeObserver(() => holder.clientWidth && plot.setSize(size())).observe(holder);
    follow();
  };
  new IntersectionObserver((seen) => seen.at(-1).isIntersecting && start(), { root: document, rootMargin: "1500px" }).observe(holder);
  holder.addEventListener("focus", start);
  addEventListener("beforeprint", start);
  return figure;
}

/** uPlot takes the mouse. This adds the keyboard and fingers: one reads, and two zoom and pan. */
function steer(plot, holder, held) {
  const point = (step) => update({ step: held[nearest(held, step)] });
  holder.onkeydown = (event) => {
    const [from, to] = shownSteps(), at = nearest(held, view.step ?? to);
    const go = (place) => {
      const step = held[Math.max(0, Math.min(held.length - 1, place))], past = step - Math.max(from, Math.min(to, step));
      if (past) zoomTo(from + past, to + past);
      point(step);
    };
    const stride = view.step == null ? 0 : event.shiftKey ? 10 : 1, all = () => update({ zoom: null });
    const closer = () => zoomBy(0.5, view.step);
    const act = {
      ArrowLeft: () => go(at - stride), ArrowRight: () => go(at + stride), Home: () => go(0), End: () => go(Infinity),
      "+": closer, "=": closer, "-": () => zoomBy(2, view.step), 0: all, Escape: all,
    }[event.key];
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act();
  };
  let pinched;
  const touch = (event) => {
    const { left, width } = plot.over.getBoundingClientRect();
    const places = [...event.touches].map((each) => each.clientX - left).sort((a, b) => a - b);
    const steps = places.map((place) => plot.posToVal(place, "x"));
    if (places.length === 1) return point(steps[0]);
    if (event.cancelable) event.preventDefault();
    if (event.type === "touchstart") return void (pinched = steps);
    const perPixel = (pinched[1] - pinched[0]) / Math.max(1, places[1] - places[0]);
    zoomTo(pinched[0] - perPixel * places[0], pinched[0] + perPixel * (width - places[0]));
  };
  for (const kind of ["touchstart", "touchmove"]) holder.addEventListener(kind, touch, { passive: false });
  plot.over.addEventListener("mousemove", ({ clientX }) => point(plot.posToVal(clientX - plot.over.getBoundingClientRect().left, "x")));
  plot.over.addEventListener("mouseleave", () => update({ step: null }));
}

function draw(holder, size, lines, ends, format, zero) {
  const series = [{}], tables = [], bands = [];
  const add = (steps, values, style) => {
    tables.push([steps, values]);
    return series.push({ points: { show: false }, ...style }) - 1;
  };
  for (const line of lines) {
    const { steps, values, gaps, trend, level, colour: stroke } = line;
    if (level) {
      add(distinct(ends), distinct(ends).map(() => level), { stroke, width: 1.5, dash: [6, 4] });
      continue;
    }
    if (line.band?.every((edge) => edge.steps.length)) {
      const [low, high] = line.band.map((edge) => add(edge.steps, edge.values, { width: 0, stroke, spanGaps: true }));
      bands.push({ series: [high, low], fill: faded(stroke, 0.15) });
    }
    const at = new Map(steps.map((step, i) => [step, values[i]])), all = ordered([...steps, ...gaps]);
    const dots = { show: values.length <= (line.points ? 40 : gaps.length ? 30 : 1), size: 6, fill: stroke };
    add(all, all.map((step) => at.get(step) ?? null), trend ? { stroke: faded(stroke, 0.35), width: 1 } : { stroke, width: 2, points: dots });
    if (trend) add(trend.map((each) => each.step), trend.map((each) => each.value), { stroke, width: 2 });
    if (line.broken && gaps.length) {
      add(gaps, gaps.map(() => 1), { scale: "marks", stroke: RED, width: 0, points: { show: true, size: 7, fill: RED } });
    }
  }
  const axis = { stroke: GREY, font: "11px system-ui, sans-serif", grid: { stroke: faded(GREY, 0.15), width: 1 }, ticks: { show: false } };
  const wholeSteps = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((ten) => [ten, 2 * ten, 5 * ten]);
  const inBytes = format === bytes && { incrs: Array.from({ length: 30 }, (_, power) => 2 ** (power + 16)) };
  const levels = lines.flatMap((line) => line.level ?? []);
  const range = (_, lowest, highest) => {
    const seen = [lowest, highest, ...levels, zero ? 0 : null].filter((value) => value != null);
    const [low, high] = seen.length ? [Math.min(...seen), Math.max(...seen)] : [0, 1];
    const room = high - low ? (high - low) / 16 : Math.abs(high) / 16 || 1;
    const top = format === percent && high <= 1 ? Math.min(1.02, high + room) : high + room;
    return [low >= 0 ? Math.max(0, low - room) : low - room, top];
  };
  // Ticks that three digits cannot tell apart get more.
  const labels = (ticks) => (distinct(ticks.map(format)).length === ticks.length ? ticks.map(format) : ticks.map((tick) => String(+tick.toPrecision(7))));
  const zoomToSelection = (plot) => {
    const { left, width } = plot.select;
    if (width > 3) zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    plot.setSelect({ width: 0 }, false);
  };
  const options = {
    ...size,
    series,
    bands,
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => update({ zoom: null }) } },
    padding: [8, 24, 0, 0],
    scales: {
      x: { time: false, range: (_, low, high) => view.zoom ?? (low < high ? [low, high] : [Math.max(0, low - 1), low + 1]) },
      y: { range },
      marks: { range: [0, 1] },
    },
    axes: [
      { ...axis, size: 24, incrs: wholeSteps, values: (_, ticks) => ticks.map(whole) },
      { ...axis, ...inBytes, size: 68, values: (_, ticks) => labels(ticks) },
    ],
    hooks: { setSelect: [zoomToSelection] },
  };
  return new uPlot(options, uPlot.join(tables), holder);
}

/** One metric: a line for each run, or for `options.among`. With no name it is the reward. */
function curve(title, name, options) {
  const isEvaluation = name?.startsWith("eval/");
  const ofRun = (run) =>
    linesOf(run, name ?? run.reward, (own) => ({ ...column(own, name ?? run.reward), smooth: !isEvaluation, points: isEvaluation }));
  return chart(title, (options?.among ?? runs).flatMap(ofRun), options);
}
