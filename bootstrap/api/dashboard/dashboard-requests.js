// The list of slow and failed requests, and one request as a waterfall.

import { address, clock, dotted, duration, el, groupBy, keyed, set, svg } from "./dashboard-dom.js";

const SHORTEST_SHARE = 0.002; // A phase below both of these gets no row of its own.
const SHORTEST_S = 0.005;

export const nameOr = (name, none) => name || `(no ${none})`;

function outcome(request) {
  const { failure, attempts } = request;
  if (failure?.status === 499) return ["quiet", failure.code];
  if (failure) return [failure.status >= 500 ? "bad" : "doubt", `${failure.status} ${failure.code}`];
  if (attempts.some((attempt) => attempt.resumes)) return ["doubt", "resumed"];
  if (attempts.length > 1) return ["doubt", "retried"];
  return request.is_slow ? ["doubt", "slow"] : ["quiet", "ok"];
}

function outcomeChip(request) {
  const [tone, text] = outcome(request);
  return el("span", tone, el("span", "state", text));
}

function bars(phases, total) {
  const share = (seconds) => `${((100 * seconds) / (total || 1)).toFixed(2)}%`;
  return svg("svg", { class: "bars" }, ...phases.map(({ name, start, seconds }) =>
    svg("rect", { class: `phase ${name}`, x: share(start), width: share(seconds), height: "100%" })));
}

// The name of the phase that took the most time, over all attempts.
function mostly(request) {
  const sum = (phases) => phases.reduce((total, phase) => total + phase.seconds, 0);
  const groups = [...groupBy(request.phases, (phase) => phase.name)];
  return groups.sort(([, a], [, b]) => sum(b) - sum(a))[0]?.[0];
}

export function table(className, columns, rows) {
  const heads = columns.map(([title, kind]) => el("th", kind, title));
  rows.forEach((row) => [...row.cells].forEach((cell, index) => { cell.className = columns[index][1]; }));
  return el("table", className, el("thead", "", el("tr", "", ...heads)), el("tbody", "", ...rows));
}

export const row = (className, ...cells) => el("tr", className, ...cells.map((cell) => el("td", "", cell)));

// `link` gives the address that opens a request.
export function requestList(requests, opened, link) {
  const columns = [
    ["Ended", "time wide"], ["Request", "name"], ["Model and tenant", "name wide"], ["Outcome", "outcome"],
    ["First token", "number wide"], ["Total", "number"], ["Where the time went", "where"],
  ];
  return table("requests", columns, requests.map((request) =>
    keyed(`${request.id} ${request.ended_at}`, row(request.ended_at === opened?.ended_at ? "chosen" : "",
      clock(request.ended_at),
      set(el("a", "address", request.id), { href: link(request), title: request.id }),
      dotted(request.model, request.tenant),
      outcomeChip(request),
      duration(request.first_token),
      duration(request.seconds),
      set(el("div", "", bars(request.phases, request.seconds)), { title: `mostly ${mostly(request)}` })))));
}

function phaseRow(phase, request, isLongest) {
  return el("div", `step${isLongest ? " longest" : ""}`,
    el("span", "label", el("b", "", phase.name), el("span", "faint", ` ${phase.meaning}`)),
    bars([phase], request.seconds),
    el("span", "number", duration(phase.seconds)));
}

const problemText = ({ code, owner, message }) => dotted(`${code} (${owner})`, message);

function attemptRow(attempt, index) {
  const workers = [...new Set([attempt.prefill, attempt.decode])].map(address).join(" → ");
  return el("div", "attempt",
    el("b", "", `Attempt ${index + 1}${attempt.resumes ? ", a resume" : ""} `),
    el("span", "mono faint", workers),
    attempt.failure && el("p", "failure", problemText(attempt.failure)));
}

// Each attempt's heading stands before the first phase that it began.
function steps(request) {
  const longest = Math.max(...request.phases.map((phase) => phase.seconds));
  const shortest = Math.min(SHORTEST_SHARE * request.seconds, SHORTEST_S);
  return [
    ...request.attempts.map((attempt, index) => [attempt.start, attemptRow(attempt, index)]),
    ...request.phases.filter((phase) => phase.seconds >= shortest)
      .map((phase) => [phase.start, phaseRow(phase, request, phase.seconds === longest)]),
  ].sort(([a], [b]) => a - b).map(([, element]) => element);
}

export function waterfall(request, closeLink) {
  const { prompt_tokens: prompt, cached_tokens: cached, failure } = request;
  const isRepeated = request.attempts.some((attempt) => attempt.failure?.code === failure?.code);
  return el("article", "card waterfall",
    el("div", "title",
      el("h3", "address", request.id),
      outcomeChip(request),
      set(el("a", "close", "Close"), { href: closeLink })),
    el("p", "faint", dotted(clock(request.ended_at), request.route, request.model, request.tenant,
      prompt && `${prompt} tokens in (${cached} cached)`, `${request.completion_tokens} out`,
      request.trace_id && `trace ${request.trace_id}`)),
    failure && !isRepeated && el("p", "failure", problemText(failure)),
    el("div", "steps", ...steps(request),
      el("div", "step total",
        el("span", "label", el("b", "", "total"),
          request.first_token !== null && el("span", "faint", ` First token at ${duration(request.first_token)}`)),
        bars(request.phases, request.seconds),
        el("span", "number", duration(request.seconds)))));
}
