// The six small charts. Each point is the requests that ended in five seconds.

import { amount, duration, el, keyed, percent, set, svg } from "./dashboard-dom.js";

const HEIGHT = 100;
const FEWEST_POINTS = 12;
const SNAP_PX = 6;

// The first series is the one whose peaks the pointer snaps to. `least` is the lowest top of the
// scale, so that noise does not look like a peak.
export const CHARTS = {
  requests: {
    title: "Requests/s", format: amount, least: 1,
    series: { main: (f) => f.requests },
    figures: (f) => [amount(f.requests)],
  },
  tokens: {
    title: "Tokens/s", format: amount, least: 10, hasTwoScales: true, // prompts would dwarf answers
    series: { second: (f) => f.prompt_tokens, main: (f) => f.completion_tokens },
    figures: (f) => [amount(f.completion_tokens), "out", `${amount(f.prompt_tokens)} in`],
  },
  first_token: spreadChart("First token", (f) => f.first_token),
  queue: spreadChart("Queue", (f) => f.queue),
  cache: {
    title: "Cache hits", format: percent, least: 1,
    series: { main: (f) => f.cache_hits },
    figures: (f) => [percent(f.cache_hits), "of tokens"],
  },
  errors: {
    title: "Errors/s", format: amount, least: 1,
    series: { bad: (f) => f.errors, doubt: (f) => f.refusals },
    figures: (f) => [amount(f.errors), "5xx", `${amount(f.refusals)} 4xx`],
  },
};

function spreadChart(title, spread) {
  return {
    title, format: duration, least: 0.01,
    series: { second: (f) => spread(f)?.slowest, main: (f) => spread(f)?.median },
    figures: (f) => [duration(spread(f)?.median), "median", `${duration(spread(f)?.slowest)} slowest`],
  };
}

// The points to draw, with their times. A young router's few points get the whole width.
export function pointsOf({ start, step, points }) {
  const first = Math.min(points.findIndex(Boolean), points.length - FEWEST_POINTS);
  return points.map((figures, index) => ({ at: start + index * step, figures })).slice(Math.max(first, 0));
}

const valuesOf = (points, value) => points.map(({ figures }) => (figures && value(figures)) ?? null);

// The point under the pointer, or a higher one close by, since a peak is only pixels wide.
export function pointAt(name, points, x, width) {
  const values = valuesOf(points, Object.values(CHARTS[name].series)[0]);
  const under = Math.min(Math.max(Math.floor((x / width) * points.length), 0), points.length - 1);
  const reach = Math.floor((SNAP_PX / width) * points.length);
  let best = under;
  for (let index = under - reach; index <= under + reach; index++) {
    if (values[index] > 1.5 * values[under] && values[index] > values[best]) best = index;
  }
  return points[best];
}

// The smallest of 1, 2 or 5 times a power of ten that is not below `value`.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= value);
}

// A line with a gap wherever there is no value, and the area under it.
function shapes(kind, values, top) {
  const runs = [[]];
  values.forEach((value, index) => {
    if (value === null) runs.push([]);
    else runs.at(-1).push([index + 0.5, (HEIGHT * (1 - value / top)).toFixed(1)]);
  });
  const drawn = runs.filter((run) => run.length).map((run) =>
    [[run[0][0] - 0.5, run[0][1]], ...run, [run.at(-1)[0] + 0.5, run.at(-1)[1]]]);
  const area = drawn.map((run) => `M${run[0][0]},${HEIGHT}L${run.join(" ")}V${HEIGHT}Z`);
  return [
    svg("path", { class: `area ${kind}`, d: area.join("") }),
    svg("path", { class: `line ${kind}`, d: drawn.map((run) => `M${run.join(" ")}`).join("") }),
  ];
}

// `marked` maps a class to the time of a point that is drawn as a band.
export function chart(name, points, figures, marked) {
  const { title, format, least, series, hasTwoScales } = CHARTS[name];
  const lines = Object.entries(series).map(([kind, value]) => [kind, valuesOf(points, value)]);
  const all = lines.flatMap(([, values]) => values);
  const top = (values) => roundUp(Math.max(least, ...(hasTwoScales ? values : all)));
  const scale = hasTwoScales ? lines.map(([, values]) => top(values)).reverse() : [top(all)];
  const bands = Object.entries(marked).map(([kind, at]) => {
    const x = points.findIndex((point) => point.at === at);
    return x >= 0 && svg("rect", { class: kind, x, y: 0, width: 1, height: HEIGHT });
  });
  // An error's colour appears only if there was one.
  const visible = lines.filter(([kind, values]) => !["bad", "doubt"].includes(kind) || values.some(Boolean));
  const plot = svg("svg", { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none" },
    svg("g", {}, ...bands), ...visible.flatMap(([kind, values]) => shapes(kind, values, top(values))));
  const [main, unit, second] = CHARTS[name].figures(figures);
  const isAlarming = name === "errors" && figures.errors > 0;
  return keyed(name, el("figure", `card chart ${name}`,
    el("figcaption", "", el("span", "", title), el("span", "faint", scale.map((most) => `0–${format(most)}`).join(", "))),
    el("p", "figure", el("b", isAlarming ? "alarming" : "", main), unit && el("span", "faint", unit)),
    el("p", "faint legend", second),
    set(el("div", "plot", plot), { "data-chart": name, tabindex: 0, role: "img", "aria-label": title })));
}
