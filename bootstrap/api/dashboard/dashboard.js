// Polls the server, asks for a token if it wants one, and says when it stops answering.

import { drawCluster } from "./dashboard-cluster.js";
import { age, byId, say } from "./dashboard-dom.js";
import { updateTraffic } from "./dashboard-traffic.js";

const POLL_MS = 1000;
const TRAFFIC_MS = 2000;
const NO_TRAFFIC_MS = 30000;
const TIMEOUT_MS = 5000;
const TOKEN = "pdgate-token";

let lastHeard = null;
let trafficDue = 0;
let asking = false;
let timer = null;

async function get(path) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.status >= 500) throw new Error(`status ${reply.status}`);
  return { status: reply.status, body: await reply.json(), token };
}

function announce(tone, verdict, summary) {
  byId("banner").className = tone;
  say("verdict", verdict);
  say("summary", summary);
  document.title = `${verdict} · pdgate`;
}

function askForToken(code, tried) {
  const secret = code === "invalid_api_key" ? "API key" : "Cluster token";
  if (tried) sessionStorage.removeItem(TOKEN);
  announce("doubt", `${secret} needed`, tried ? "That one was refused." : "");
  say("token-label", secret);
  byId("cluster").hidden = true;
  if (byId("login").hidden) {
    byId("login").hidden = false;
    byId("token").focus();
  }
}

// Gives the time until the next update.
async function update() {
  const { status, body, token } = await get("status");
  if (status === 401) {
    // Polling goes on, since the server may come back with no token.
    if (token || !asking) askForToken(body.error?.code, token);
    asking = true;
    return POLL_MS;
  }
  asking = false;
  byId("login").hidden = true;
  if (status !== 200) throw new Error(`status ${status}`);
  announce(...drawCluster(body));
  lastHeard = Date.now();
  byId("cluster").hidden = false;
  byId("cluster").className = "";
  if (Date.now() >= trafficDue) await refreshTraffic();
  return Math.max(POLL_MS, body.workers.length * 5); // a large table costs the server time
}

// Trouble with the charts must not hide the cluster's state, so only they turn grey.
async function refreshTraffic() {
  try {
    trafficDue = Date.now() + (await updateTraffic(get) ? TRAFFIC_MS : NO_TRAFFIC_MS);
    byId("traffic").className = "";
  } catch (error) {
    byId("traffic").className = "stale";
    say("moment", `Not up to date (${error.message})`);
  }
}

async function poll() {
  let pause = POLL_MS;
  try {
    pause = await update();
  } catch (error) {
    // An old picture must never pass for a healthy cluster.
    const since = lastHeard ? ` Below is how it was ${age((Date.now() - lastHeard) / 1000)} ago.` : "";
    announce("bad", "No answer", `This server does not answer (${error.message}).${since}`);
    byId("cluster").className = "stale";
    asking = false;
    trafficDue = 0;
  }
  clearTimeout(timer);
  timer = setTimeout(poll, pause);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and no token does.
  sessionStorage.setItem(TOKEN, byId("token").value.trim().replace(/[^ -~]/g, "?"));
  byId("token").value = "";
  byId("login").hidden = true;
  trafficDue = 0;
  poll();
});
addEventListener("hashchange", refreshTraffic);

poll();
