// Polls /status and draws it. Text only ever enters the page as text nodes.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const MOST_READY_WORKERS = 24;
const MOST_WORKERS = 200;
const MOST_LINKS = 12;
const MOST_NAMES = 3;
const TOKEN = "pdgate-token";
const ROLES = { prefill: "Prefill", decode: "Decode", both: "Plain" };

const byId = (id) => document.getElementById(id);
const address = (url) => url.replace(/^http:\/\//, "");
const nameOf = (model) => model.name;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

// Changes only what differs, so that a selection or an opened detail survives an update.
// An element with a key is matched by that, and any other by its position.
function patch(old, ...children) {
  const keyOf = (node) => node?.dataset?.key;
  const byKey = new Map([...old.childNodes].filter(keyOf).map((node) => [keyOf(node), node]));
  children.forEach((child, index) => {
    const here = old.childNodes[index] ?? null;
    const present = keyOf(child) ? byKey.get(keyOf(child)) : !keyOf(here) && here;
    byKey.delete(keyOf(child));
    if (!present || present.nodeName !== child.nodeName) old.insertBefore(child, here);
    else if (child.nodeType === Node.TEXT_NODE) {
      if (present.data !== child.data) present.data = child.data;
    } else {
      if (present !== here) old.insertBefore(present, here);
      for (const name of ["class", "title", "value", "max"]) {
        if (child.hasAttribute(name)) present.setAttribute(name, child.getAttribute(name));
        else present.removeAttribute(name);
      }
      patch(present, ...child.childNodes);
    }
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

function some(names) {
  const more = names.length - MOST_NAMES;
  return names.slice(0, MOST_NAMES).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

function age(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${Math.round(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))} s`;
}

// A planned stop is "dead" on the wire, so that every release can read it.
function stateOf({ state, reason, incident }) {
  return state === "dead" && !incident && reason === "stopped" ? "stopped" : state;
}

function toneOf(worker) {
  const state = stateOf(worker);
  if (state === "ready") return worker.caveat ? "doubt" : "good";
  if (["stopped", "draining"].includes(state)) return "quiet";
  return ["dead", "misconfigured"].includes(state) ? "bad" : "doubt";
}

// Lower comes first: crashes, then other trouble, then ready workers with the fullest first.
function urgency(worker) {
  const { used_tokens: used, total_tokens: total, waiting } = worker.load;
  const fullness = (total ? Math.floor((4 * used) / total) / 10 : 0) + (waiting ? 0.5 : 0);
  const rank = { bad: worker.incident ? 0 : 1, doubt: 2, good: 4 - fullness, quiet: 5 };
  return rank[toneOf(worker)];
}

function causeText(cause) {
  const rank = cause.rank === null ? "" : `rank ${cause.rank}`;
  const node = cause.node_rank === null ? "" : `node ${cause.node_rank}`;
  const where = [rank, node].filter(Boolean).join(" on ") || "the worker";
  return `${where} failed${cause.phase && ` in ${cause.phase}`}: ${cause.error}`;
}

function rankChip(rank) {
  const state = ["failed", "missing"].includes(rank.state) ? ` ${rank.state}` : "";
  const chip = el("span", `rank ${rank.state}`, `rank ${rank.rank}${state}`);
  const pid = rank.pid ? `, pid ${rank.pid}` : "";
  chip.title = `rank ${rank.rank} is ${rank.state} (tp ${rank.tp_rank}, pp ${rank.pp_rank}${pid})`;
  return chip;
}

function nodeRows(worker) {
  const urls = new Map(worker.nodes.map((node) => [node.node_rank, address(node.url)]));
  return [...groupBy(worker.ranks, (rank) => rank.node_rank)].map(([node, ranks]) =>
    el("div", "node",
      el("span", "faint", [`node ${node}`, urls.get(node)].filter(Boolean).join(" · ")),
      el("span", "ranks", ...ranks.map(rankChip))));
}

function loadRow({ load, state }) {
  if (!load.total_tokens || state === "dead") return null;
  const bar = el("progress");
  bar.max = load.total_tokens;
  bar.value = load.used_tokens;
  return el("div", "load faint",
    el("span", "", `${load.running} running, ${load.waiting} waiting`),
    bar,
    el("span", "", `KV ${Math.round((100 * load.used_tokens) / load.total_tokens)}%`));
}

function workerCard(worker) {
  const sizes = { TP: worker.tp_size, PP: worker.pp_size, DP: worker.dp_size };
  const layout = Object.entries(sizes).filter(([, size]) => size > 1).map((each) => each.join(" "));
  const state = stateOf(worker);
  const others = worker.served_names.filter((name) => name !== worker.model);
  const about = [worker.dialect, !worker.generates && "embeds or reranks", ...layout, `id ${worker.id}`];
  return keyed(worker.id, el("article", `card worker ${toneOf(worker)}`,
    el("div", "title",
      el("h3", "address", address(worker.url)),
      el("span", "state", worker.caveat ? `ready, but ${worker.caveat}` : state)),
    el("p", "faint", about.filter(Boolean).join(" · ")),
    others.length && el("p", "faint", `also serves ${some(others)}`),
    worker.reason !== state && worker.reason && el("p", "reason", worker.reason),
    ...nodeRows(worker),
    loadRow(worker)));
}

// `workers` is sorted by urgency.
function pool([key, workers]) {
  const [{ role, model }] = workers;
  const troubled = workers.filter((worker) => ["bad", "doubt"].includes(toneOf(worker))).length;
  const shown = workers.slice(0, Math.min(MOST_WORKERS, troubled + MOST_READY_WORKERS));
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const name = model ? `${ROLES[role]} · ${model}` : "Not identified";
  const more = workers.length - shown.length;
  return keyed(key, el("section", "pool",
    el("h2", "", `${name} · ${ready} of ${workers.length} ready`),
    ...shown.map(workerCard),
    more && el("p", "faint", `and ${more} more; pdgate status lists them all`)));
}

// A pool with a dead worker comes first, and the rest keep their places.
function pools(workers) {
  const groups = groupBy(workers, ({ role, model }) => (model ? `${role} ${model}` : "unknown"));
  const place = ([key, [first]]) => Math.min(urgency(first), 2) + (key === "unknown" ? 0.5 : 0);
  for (const group of groups.values()) group.sort((a, b) => urgency(a) - urgency(b));
  return [...groups].sort((a, b) => place(a) - place(b)).map(pool);
}

function incidentCard(incident, status) {
  const open = status.workers.some((worker) => worker.incident?.at === incident.at);
  const words = incident.cause.last_words.trim();
  const consequences = incident.consequences.map(causeText).join("\n");
  const detail = (title, text) =>
    text && el("details", "", el("summary", "faint", title), el("pre", "", text));
  const key = `${incident.worker} ${incident.boot_id} ${incident.at}`;
  return keyed(key, el("article", `card incident${open ? " open" : ""}`,
    el("div", "title",
      el("h3", "address", address(incident.worker)),
      el("span", "faint", `${incident.cause.kind}, ${age(status.at - incident.at)} ago`)),
    el("p", "cause", causeText(incident.cause)),
    detail("Last words", words),
    detail(plural(incident.consequences.length, "consequence"), consequences)));
}

function linksCard(links) {
  if (!links.length) return el("p", "faint", "None. Native workers link on first use.");
  const down = links.filter((link) => link.state !== "up");
  const up = links.filter((link) => link.state === "up");
  const rows = [...down.slice(0, MOST_WORKERS), ...up.slice(0, MOST_LINKS)];
  return el("div", "card",
    ...rows.flatMap((link) => [
      el("div", `link ${link.state}`,
        el("span", "", `${address(link.prefill)} → ${address(link.decode)}`),
        el("b", "", link.state)),
      link.reason && el("p", "reason", link.reason),
    ]),
    links.length > rows.length && el("p", "faint", `and ${links.length - rows.length} more`));
}

function notices(status) {
  const settling = "The registry has just started, and may not know every worker yet.";
  return [
    // A model's adapters mostly share its note.
    ...[...groupBy(status.models.filter((model) => model.note), (model) => model.note)]
      .map(([note, models]) =>
        el("li", models[0].serving ? "doubt" : "bad", `${some(models.map(nameOf))}: ${note}`)),
    ...[...status.problems, ...(status.settled ? [] : [settling])].map((text) =>
      el("li", "doubt", text)),
  ];
}

function announce(tone, verdict, summary) {
  byId("banner").className = tone;
  patch(byId("verdict"), new Text(verdict));
  patch(byId("summary"), new Text(summary));
  document.title = `${verdict} · pdgate`;
}

function verdict(status, workers) {
  const unserved = status.models.filter((model) => !model.serving).map(nameOf);
  if (!status.serving && !status.settled) return ["doubt", "Starting"];
  if (!status.serving) return ["bad", ["Not serving", some(unserved)].filter(Boolean).join(": ")];
  const faults = workers.filter((worker) => toneOf(worker) === "bad").length
    + status.links.filter((link) => link.state === "broken").length
    + status.problems.length;
  const waiting = workers.filter((worker) => toneOf(worker) === "doubt").length;
  const trouble = [
    faults && plural(faults, "fault"),
    waiting && `${plural(waiting, "worker")} needing attention`,
  ].filter(Boolean);
  return trouble.length ? ["doubt", `Serving, with ${trouble.join(" and ")}`] : ["good", "Serving"];
}

function draw(status) {
  // A follower whose leader is known is drawn as a node of that worker.
  const caveats = new Map([
    ...status.slow.map((id) => [id, "slow"]),
    ...status.sidelined.map((id) => [id, "unused"]),
  ]);
  const workers = status.workers.filter((worker) => !worker.leader)
    .map((worker) => ({ ...worker, caveat: caveats.get(worker.id) }));
  const counts = [...groupBy(workers, stateOf)]
    .map(([state, group]) => `${group.length} ${state}`).sort().join(", ");
  const summary = workers.length ? `${plural(workers.length, "worker")}: ${counts}` : "No worker is listed.";
  announce(...verdict(status, workers), summary);

  const incidents = status.incidents.map((incident) => incidentCard(incident, status));
  const calm = `No incidents since the registry started, ${age(status.at - status.started)} ago.`;
  patch(byId("notices"), ...notices(status));
  patch(byId("pools"), ...pools(workers));
  patch(byId("incidents"), ...(incidents.length ? incidents : [el("p", "faint", calm)]));
  patch(byId("links"), linksCard(status.links));
}

function askForToken(code, tried) {
  const secret = code === "invalid_api_key" ? "API key" : "Cluster token";
  if (tried) sessionStorage.removeItem(TOKEN);
  announce("doubt", `${secret} needed`, tried ? "That one was refused." : "");
  byId("token-label").textContent = secret;
  byId("cluster").hidden = true;
  if (byId("login").hidden) {
    byId("login").hidden = false;
    byId("token").focus();
  }
}

let lastHeard = null;
let asking = false;
let timer = null;

function schedule(pause) {
  clearTimeout(timer);
  timer = setTimeout(poll, pause);
}

async function poll() {
  const token = sessionStorage.getItem(TOKEN);
  let pause = POLL_MS;
  try {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const reply = await fetch("status", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.status === 401) {
      // Polling goes on, since the server may come back with no token.
      const { error } = await reply.json();
      if (token || !asking) askForToken(error?.code, token);
      asking = true;
      return schedule(pause);
    }
    asking = false;
    byId("login").hidden = true;
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    const status = await reply.json();
    draw(status);
    lastHeard = Date.now();
    pause = Math.max(POLL_MS, status.workers.length * 5); // a large table costs the server time
    byId("cluster").hidden = false;
    byId("cluster").className = "";
  } catch (error) {
    // An old picture must never pass for a healthy cluster.
    const since = lastHeard ? ` Below is how it was ${age((Date.now() - lastHeard) / 1000)} ago.` : "";
    announce("bad", "No answer", `This server does not answer (${error.message}).${since}`);
    byId("cluster").className = "stale";
    asking = false;
  }
  schedule(pause);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and no token does.
  sessionStorage.setItem(TOKEN, byId("token").value.trim().replace(/[^ -~]/g, "?"));
  byId("token").value = "";
  byId("login").hidden = true;
  poll();
});

poll();
