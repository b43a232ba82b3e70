// Polls /status and draws it. Text only ever enters the page as text nodes.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const MOST_READY_WORKERS = 24;
const MOST_WORKERS = 200;
const MOST_LINKS = 12;
const TOKEN = "pdgate-token";
const ROLES = { prefill: "Prefill", decode: "Decode", both: "Plain" };

const byId = (id) => document.getElementById(id);
const address = (url) => url.replace(/^http:\/\//, "");
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

// Changes only what differs, so that a selection or an opened detail survives an update.
function patch(old, ...children) {
  children.forEach((child, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(child);
    else if (present.nodeName !== child.nodeName) present.replaceWith(child);
    else if (child.nodeType === Node.TEXT_NODE) {
      if (present.data !== child.data) present.data = child.data;
    } else {
      for (const name of ["class", "title", "value", "max"]) {
        if (child.hasAttribute(name)) present.setAttribute(name, child.getAttribute(name));
        else present.removeAttribute(name);
      }
      patch(present, ...child.childNodes);
    }
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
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

function toneOf(worker) {
  if (worker.state === "ready") return "good";
  if (worker.state === "dead") return worker.reason === "stopped" ? "quiet" : "bad";
  return worker.state === "misconfigured" ? "bad" : "doubt";
}

function causeText(cause) {
  const rank = cause.rank === null ? "" : `rank ${cause.rank}`;
  const node = cause.node_rank === null ? "" : `node ${cause.node_rank}`;
  const where = [rank, node].filter(Boolean).join(" on ") || "the worker";
  return `${where} failed${cause.phase && ` in ${cause.phase}`}: ${cause.error}`;
}

function rankChip(rank) {
  const told = ["failed", "missing"].includes(rank.state) ? `rank ${rank.rank} ${rank.state}` : "";
  const chip = el("span", `rank ${rank.state}`, told || String(rank.rank));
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
  return el("article", `card worker ${toneOf(worker)}`,
    el("div", "title", el("h3", "address", address(worker.url)), el("span", "state", worker.state)),
    el("p", "faint", [worker.dialect, ...layout, `id ${worker.id}`].filter(Boolean).join(" · ")),
    worker.reason && el("p", "reason", worker.reason),
    ...nodeRows(worker),
    loadRow(worker));
}

function pool(workers) {
  const [{ role, model }] = workers;
  const order = ["bad", "doubt", "good", "quiet"];
  workers.sort((a, b) => order.indexOf(toneOf(a)) - order.indexOf(toneOf(b)));
  const troubled = workers.filter((worker) => ["bad", "doubt"].includes(toneOf(worker))).length;
  const shown = workers.slice(0, Math.min(MOST_WORKERS, troubled + MOST_READY_WORKERS));
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const name = model ? `${ROLES[role]} · ${model}` : "Not identified";
  const more = workers.length - shown.length;
  return el("section", "pool",
    el("h2", "", `${name} · ${ready} of ${workers.length} ready`),
    ...shown.map(workerCard),
    more && el("p", "faint", `and ${more} more; pdgate status lists them all`));
}

function incidentCard(incident, status) {
  const open = status.workers.some((worker) => worker.incident?.at === incident.at);
  const words = incident.cause.last_words.trim();
  const consequences = incident.consequences.map(causeText).join("\n");
  const detail = (title, text) =>
    text && el("details", "", el("summary", "faint", title), el("pre", "", text));
  return el("article", `card incident${open ? " open" : ""}`,
    el("div", "title",
      el("h3", "address", address(incident.worker)),
      el("span", "faint", `${incident.cause.kind}, ${age(status.at - incident.at)} ago`)),
    el("p", "cause", causeText(incident.cause)),
    detail("Last words", words),
    detail(plural(incident.consequences.length, "consequence"), consequences));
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
    ...status.models.filter((model) => model.note).map((model) =>
      el("li", model.serving ? "doubt" : "bad", `${model.name}: ${model.note}`)),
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

function draw(status) {
  // A follower whose leader is known is drawn as a node of that worker.
  const workers = status.workers.filter((worker) => !worker.leader);
  const faults = workers.filter((worker) => toneOf(worker) === "bad").length
    + status.links.filter((link) => link.state === "broken").length
    + status.problems.length;
  const counts = [...groupBy(workers, (worker) => worker.state)]
    .map(([state, group]) => `${group.length} ${state}`).sort().join(", ");
  const summary = workers.length ? `${plural(workers.length, "worker")}: ${counts}` : "No worker is listed.";
  if (!status.serving) announce("bad", "Not serving", summary);
  else if (faults) announce("doubt", `Serving, with ${plural(faults, "fault")}`, summary);
  else announce("good", "Serving", summary);

  const pools = groupBy(workers, ({ role, model }) => (model ? `${role} ${model}` : ""));
  const incidents = status.incidents.map((incident) => incidentCard(incident, status));
  patch(byId("notices"), ...notices(status));
  patch(byId("pools"), ...[...pools.values()].map(pool));
  patch(byId("incidents"), ...(incidents.length ? incidents : [el("p", "faint", "None.")]));
  patch(byId("links"), linksCard(status.links));
}

function askForToken(code, tried) {
  const secret = code === "invalid_api_key" ? "API key" : "Cluster token";
  sessionStorage.removeItem(TOKEN);
  announce("doubt", `${secret} needed`, tried ? "That one was refused." : "");
  byId("token-label").textContent = secret;
  byId("cluster").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

let lastHeard = null;

async function poll() {
  const token = sessionStorage.getItem(TOKEN);
  let pause = POLL_MS;
  try {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const reply = await fetch("status", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.status === 401) return askForToken((await reply.json()).error?.code, token);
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
  }
  setTimeout(poll, pause);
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
