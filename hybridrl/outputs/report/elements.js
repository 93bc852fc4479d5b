// Elements and numbers. Text only ever enters the page as a text node.
"use strict";

/** el("td.number", "12"): strings among the children become text. */
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const set = Object.assign;
const note = (...children) => el("p.note", ...children);
const grid = (charts) => el("div.grid", charts);
const button = (text, onclick, more) => set(el("button", text), { onclick }, more);

function section(id, title, ...children) {
  return set(el("section", el("h2", set(el("a", title), { onclick: jumpTo(id), href: `#${id}` })), ...children), { id });
}

/** In a notebook's frame, a plain link would load the notebook itself. */
const jumpTo = (id) => () => window === top || (document.getElementById(id).scrollIntoView(), false);

/** On a narrow screen each row becomes a card, whose cells carry their headings. */
function table(head, rows) {
  const cell = (content, i) => {
    const node = el("td", el("span", content));
    if (i && head[i]) node.dataset.heading = head[i];
    return node;
  };
  const body = rows.filter(Boolean).map((row) => el("tr", row.map(cell)));
  return body.length > 0 && el("div.table", el("table", el("tr.head", head.map((text) => el("th", text))), body));
}

const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const distinct = (values) => [...new Set(values)];

/** A value that is not finite arrives as text, and stays so. */
const or = (format) => (value) => (value == null ? "–" : typeof value === "string" ? value : format(value));
const whole = or((value) => Math.round(value).toLocaleString("en"));
const number = or((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return (+value.toPrecision(3)).toExponential();
  return size >= 1000 ? whole(value) : String(+value.toPrecision(3));
});
/** Only all is 100%, and only none is 0%. */
const percent = or((value) => {
  const shown = +(100 * value).toFixed(1);
  return `${shown % 100 || Number.isInteger(value) ? shown : +(100 * value).toPrecision(shown ? 7 : 2)}%`;
});
const points = or((value) => `${+(100 * value).toFixed(1)} points`);
const bytes = or((value) => {
  const [power, unit] = !value || value >= 2 ** 28 ? [30, "GiB"] : value >= 2 ** 18 ? [20, "MiB"] : [10, "KiB"];
  return `${number(value / 2 ** power)} ${unit}`;
});
const seconds = or((value) => `${number(value)} s`);
const signed = (format) => or((value) => ["−", "", "+"][Math.sign(value) + 1] + format(Math.abs(value)));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** The format of a difference between two values. */
const changeIn = (format) => signed(format === percent ? points : format);
const interval = ({ low, high }, format) => `${changeIn(format)(low).replace(" points", "")} to ${changeIn(format)(high)}`;

const GREY = "hsl(217 8% 56%)", RED = "hsl(2 70% 55%)";
/** Each hue lies a golden angle from the last, so that none repeats and neighbours differ most. */
function colour(i) {
  const hue = (215 + 222.492 * i) % 360, isBright = hue > 45 && hue < 195;
  return `hsl(${hue} ${[68, 62, 50][i % 3]}% ${isBright ? 39 : 57}%)`;
}
const faded = (hsl, opacity) => hsl.replace(")", ` / ${opacity})`);
