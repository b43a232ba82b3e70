// Draws /status: faults first, then the pools of workers, roles, incidents and links.

import { address, age, amount, byId, dotted, el, groupBy, keyed, patch, plural, set, some } from "./dashboard-dom.js";

const MOST_FAULT_CARDS = 6;
const MOST_NOTICES = 4;
const MOST_CARDS = 4; // A larger pool is drawn as tiles, with cards for its most urgent workers.
const MOST_LINKS = 12;
const MOST_BROKEN_LINKS = 200;
const MOST_CHANGES = 5;
const ROLES = { prefill: "Prefill", decode: "Decode", both: "Plain" };

const pinned = new Set(); // the ids of the workers whose tiles were clicked
let latest = null;

const nameOf = (model) => model.name;
const fullness = ({ load }) => (load.total_tokens ? load.used_tokens / load.total_tokens : 0);
const detail = (title, text) =>
  text && el("details", "", el("summary", "faint", title), el("pre", "", text));

// For older releases, a planned stop is sent as "dead" and a change of role as "starting".
function stateOf({ state, reason, incident, next_role: nextRole }) {
  if (state === "starting" && nextRole) return "changing";
  return state === "dead" && !incident && reason === "stopped" ? "stopped" : state;
}

function labelOf(worker) {
  if (worker.caveat) return `ready, but ${worker.caveat}`;
  return stateOf(worker) === "changing" ? `changing to ${worker.next_role}` : stateOf(worker);
}

function toneOf(worker) {
  const state = stateOf(worker);
  if (state === "ready") return worker.caveat ? "doubt" : "good";
  if (["stopped", "draining", "changing"].includes(state)) return "quiet";
  return ["dead", "misconfigured"].includes(state) ? "bad" : "doubt";
}

// Lower comes first: crashes, then other trouble, then ready workers with the fullest first.
function urgency(worker) {
  const busy = Math.floor(4 * fullness(worker)) / 10 + (worker.load.waiting ? 0.5 : 0);
  return { bad: worker.incident ? 0 : 1, doubt: 2, good: 4 - busy, quiet: 5 }[toneOf(worker)];
}

const byUrgency = (a, b) => urgency(a) - urgency(b) || (b.incident?.at ?? 0) - (a.incident?.at ?? 0);

function causeText(cause) {
  const rank = cause.rank === null ? "" : `rank ${cause.rank}`;
  const node = cause.node_rank === null ? "" : `node ${cause.node_rank}`;
  const where = [rank, node].filter(Boolean).join(" on ") || "the worker";
  return `${where} failed${cause.phase && ` in ${cause.phase}`}: ${cause.error}`;
}

// Workers

function rankChip(rank) {
  const state = ["failed", "missing"].includes(rank.state) ? ` ${rank.state}` : "";
  const pid = rank.pid ? `, pid ${rank.pid}` : "";
  const title = `rank ${rank.rank} is ${rank.state} (tp ${rank.tp_rank}, pp ${rank.pp_rank}${pid})`;
  return set(el("span", `rank ${rank.state}`, `rank ${rank.rank}${state}`), { title });
}

function nodeRows(worker) {
  const urls = new Map(worker.nodes.map((node) => [node.node_rank, address(node.url)]));
  return [...groupBy(worker.ranks, (rank) => rank.node_rank)].map(([node, ranks]) =>
    el("div", "node",
      el("span", "faint", dotted(`node ${node}`, urls.get(node))),
      el("span", "ranks", ...ranks.map(rankChip))));
}

function loadRow(worker) {
  const { load, state } = worker;
  if (!load.total_tokens || state === "dead") return null;
  return el("div", "load faint",
    el("span", "", `${load.running} running, ${load.waiting} waiting`),
    set(el("progress"), { max: load.total_tokens, value: load.used_tokens }),
    el("span", "", `KV ${Math.round(100 * fullness(worker))}%`));
}

// `place` names the worker's pool, on a card that stands outside it.
function workerCard(worker, place) {
  const sizes = { TP: worker.tp_size, PP: worker.pp_size, DP: worker.dp_size };
  const layout = Object.entries(sizes).filter(([, size]) => size > 1).map((each) => each.join(" "));
  const others = worker.served_names.filter((name) => name !== worker.model);
  const kind = [worker.dialect, !worker.generates && "embeds or reranks", worker.auto_role && "auto role"];
  return keyed(worker.id, el("article", `card worker ${toneOf(worker)}`,
    el("div", "title",
      el("h3", "address", address(worker.url)),
      el("span", "state", labelOf(worker))),
    el("p", "faint", dotted(place, ...kind, ...layout, `id ${worker.id}`)),
    others.length && el("p", "faint", `also serves ${some(others)}`),
    worker.reason !== stateOf(worker) && worker.reason && el("p", "reason", worker.reason),
    el("div", "nodes", ...nodeRows(worker)),
    loadRow(worker)));
}

function tile(worker) {
  const level = Math.min(3, Math.floor(4 * fullness(worker)));
  const title = dotted(address(worker.url), labelOf(worker), `KV ${Math.round(100 * fullness(worker))}%`);
  const attributes = { title, "data-worker": worker.id, "aria-pressed": pinned.has(worker.id) };
  return keyed(worker.id, set(el("button", `tile ${toneOf(worker)} level-${level}`), attributes));
}

const poolName = ({ role, model }) => (model ? dotted(ROLES[role], model) : "Not identified");

// The workers in `above` have their cards among the faults.
function pool([name, workers], above) {
  const rest = workers.filter((worker) => !above.has(worker)).sort(byUrgency);
  const chosen = rest.filter((worker) => pinned.has(worker.id));
  const shown = [...new Set([...chosen, ...rest.slice(0, MOST_CARDS)])];
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const more = rest.length - shown.length;
  return keyed(name, el("section", "pool",
    el("h2", "", name, el("span", "faint", ` ${ready} of ${workers.length} ready`)),
    workers.length > MOST_CARDS && keyed("tiles", el("div", "card tiles", ...workers.map(tile))),
    ...shown.map((worker) => workerCard(worker)),
    more && el("p", "faint", `and ${more} more; pick a tile to see one`)));
}

function pools(workers, above) {
  const isUnknown = ([, [first]]) => Number(!first.model);
  return [...groupBy(workers, poolName)].sort((a, b) => isUnknown(a) - isUnknown(b))
    .filter(([, members]) => members.some((worker) => !above.has(worker)))
    .map((each) => pool(each, above));
}

// Faults

// Lines of one kind, of which only the first few take up room.
function notices(tone, texts) {
  const more = texts.slice(MOST_NOTICES);
  return [
    ...texts.slice(0, MOST_NOTICES).map((text) => el("p", `notice ${tone}`, text)),
    detail(`and ${more.length} more`, more.join("\n")),
  ];
}

function modelNotes(status, serving) {
  const noted = status.models.filter((model) => model.note && model.serving === serving);
  // A model's adapters mostly share its note.
  return [...groupBy(noted, (model) => model.note)]
    .map(([note, models]) => `${some(models.map(nameOf))}: ${note}`);
}

function warnings(status, workers) {
  const settling = "The registry has just started, and may not know every worker yet.";
  const unsure = groupBy(workers.filter((worker) => toneOf(worker) === "doubt"), labelOf);
  const broken = status.links.filter((link) => link.state === "broken");
  // Advice on a model that has a note would say the same again.
  const noted = new Set(status.models.filter((model) => model.note).map(nameOf));
  const advice = (status.balance?.advice ?? []).filter((each) => wantsAction(each) && !noted.has(each.model));
  const ends = (link) => `${address(link.prefill)} → ${address(link.decode)}`;
  return [
    ...status.problems,
    !status.settled && settling,
    ...modelNotes(status, true),
    broken.length && `${plural(broken.length, "broken link")}: ${some(broken.map(ends))}`,
    ...[...unsure].map(([label, group]) => (group.length === 1
      ? dotted(`${address(group[0].url)} is ${label}`, group[0].reason)
      : `${group.length} workers are ${label}: ${some(group.map((worker) => address(worker.url)))}`)),
    ...advice.map((each) => `${each.model}: ${each.text}`),
  ].filter(Boolean);
}

function faults(status, workers, bad) {
  const cards = bad.slice(0, MOST_FAULT_CARDS).map((worker) => workerCard(worker, poolName(worker)));
  const more = bad.slice(MOST_FAULT_CARDS).map((worker) => `${address(worker.url)}: ${worker.reason}`);
  const blocks = [
    ["unserved", "notices", notices("bad", modelNotes(status, false))],
    ["workers", "cards", cards],
    ["more", "notices", [detail(`and ${more.length} more with faults`, more.join("\n"))]],
    ["doubts", "notices", notices("doubt", warnings(status, workers))],
  ];
  return blocks.filter(([, , children]) => children.some(Boolean))
    .map(([key, className, children]) => keyed(key, el("div", className, ...children)));
}

// The side column

const wantsAction = (advice) => advice.is_for_operator;

function adviceCard(advice) {
  const sides = ["prefill", "decode"].map((role) => [role, advice[role]]);
  const rows = sides.map(([role, { ready, needed }]) =>
    el("div", `load faint${needed > ready ? " short" : ""}`,
      el("span", "role", ROLES[role]),
      set(el("progress"), { max: Math.max(ready, needed ?? 0) || 1, value: needed ?? 0 }),
      el("span", "", needed === null ? `${ready} ready` : `needs ${needed.toFixed(1)}, has ${ready}`)));
  return keyed(advice.model, el("article", `card advice ${wantsAction(advice) ? "doubt" : "quiet"}`,
    el("div", "title", el("h3", "address", advice.model), el("span", "state", advice.verdict)),
    ...rows,
    el("p", "", advice.text)));
}

function changesCard(changes, now) {
  return changes.length && el("div", "card", ...changes.slice(0, MOST_CHANGES).flatMap((change) => [
    el("div", `link ${change.outcome}`,
      el("span", "", `${address(change.worker)}: ${change.old_role} → ${change.role}`),
      el("b", "", `${change.outcome}, ${age(now - change.at)} ago`)),
    el("p", "faint", change.problem || change.reason),
  ]));
}

function incidentCard(incident, status) {
  const open = status.workers.some((worker) => worker.incident?.at === incident.at);
  const consequences = incident.consequences.map(causeText).join("\n");
  const key = `${incident.worker} ${incident.boot_id} ${incident.at}`;
  return keyed(key, el("article", `card incident${open ? " open" : ""}`,
    el("div", "title",
      el("h3", "address", address(incident.worker)),
      el("span", "faint", `${incident.cause.kind}, ${age(status.at - incident.at)} ago`)),
    el("p", "cause", causeText(incident.cause)),
    detail("Last words", incident.cause.last_words.trim()),
    detail(plural(incident.consequences.length, "consequence"), consequences)));
}

function linksCard(links) {
  if (!links.length) return el("p", "faint", "None. Native workers link on first use.");
  const down = links.filter((link) => link.state !== "up");
  const up = links.filter((link) => link.state === "up");
  const rows = [...down.slice(0, MOST_BROKEN_LINKS), ...up.slice(0, MOST_LINKS)];
  return el("div", "card",
    ...rows.flatMap((link) => [
      el("div", `link ${link.state}`,
        el("span", "", `${address(link.prefill)} → ${address(link.decode)}`),
        el("b", "", link.state)),
      link.state === "up" && link.transport && el("p", "faint speed",
        dotted(link.transport, link.bytes_per_second && `${amount(link.bytes_per_second / 1e6)} MB/s`)),
      link.reason && el("p", "reason", link.reason),
    ]),
    links.length > rows.length && el("p", "faint", `and ${links.length - rows.length} more`));
}

// The banner and the whole page

function verdict(status, workers) {
  const unserved = status.models.filter((model) => !model.serving).map(nameOf);
  if (!status.serving && !status.settled) return ["doubt", "Starting"];
  if (!status.serving) return ["bad", ["Not serving", some(unserved)].filter(Boolean).join(": ")];
  const count = workers.filter((worker) => toneOf(worker) === "bad").length
    + status.links.filter((link) => link.state === "broken").length
    + status.problems.length;
  const waiting = workers.filter((worker) => toneOf(worker) === "doubt").length;
  const trouble = [
    count && plural(count, "fault"),
    waiting && `${plural(waiting, "worker")} needing attention`,
  ].filter(Boolean);
  return trouble.length ? ["doubt", `Serving, with ${trouble.join(" and ")}`] : ["good", "Serving"];
}

// Gives the banner's tone, verdict and summary.
export function drawCluster(status) {
  latest = status;
  const caveats = new Map([
    ...status.slow.map((id) => [id, "slow"]),
    ...status.sidelined.map((id) => [id, "unused"]),
  ]);
  // A follower whose leader is known is drawn as a node of that worker.
  const workers = status.workers.filter((worker) => !worker.leader)
    .map((worker) => ({ ...worker, caveat: caveats.get(worker.id) }));
  const bad = workers.filter((worker) => toneOf(worker) === "bad").sort(byUrgency);
  patch(byId("faults"), ...faults(status, workers, bad));
  patch(byId("pools"), ...pools(workers, new Set(bad.slice(0, MOST_FAULT_CARDS))));

  const { advice = [], changes = [] } = status.balance ?? {};
  byId("balance").hidden = !advice.length && !changes.length;
  patch(byId("roles"), ...advice.map(adviceCard), changesCard(changes, status.at));
  const incidents = status.incidents.map((incident) => incidentCard(incident, status));
  const calm = `No incidents since the registry started, ${age(status.at - status.started)} ago.`;
  patch(byId("incidents"), ...(incidents.length ? incidents : [el("p", "faint", calm)]));
  patch(byId("links"), linksCard(status.links));

  const counts = [...groupBy(workers, stateOf)]
    .map(([state, group]) => `${group.length} ${state}`).sort().join(", ");
  const summary = workers.length ? `${plural(workers.length, "worker")}: ${counts}` : "No worker is listed.";
  return [...verdict(status, workers), summary];
}

byId("pools").addEventListener("click", ({ target }) => {
  const id = target.dataset.worker;
  if (!id) return;
  if (!pinned.delete(id)) pinned.add(id);
  drawCluster(latest);
});
