// Draws a router's /traffic and /requests. What the reader picks is kept in the address, after
// the #, so that a view can be passed on as a link.

import { CHARTS, chart, pointAt, pointsOf } from "./dashboard-charts.js";
import { age, amount, byId, clock, duration, el, keyed, patch, percent, plural, say, set } from "./dashboard-dom.js";
import { nameOr, requestList, row, table, waterfall } from "./dashboard-requests.js";

const FEW_REQUESTS = 6;
const MOST_REQUESTS = 200;

let charts = null;
let hovered = null; // the time of the point under the pointer
let opened = null; // the record of the request in the address, or why there is none

const picks = () => new URLSearchParams(location.hash.slice(1));

// The address with these picks changed. Null removes one.
function linkTo(changes) {
  const next = picks();
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) next.delete(name);
    else next.set(name, value);
  }
  return `#${next.size ? next : "all"}`; // a bare # would scroll to the top
}

function drawCharts() {
  const points = pointsOf(charts);
  const picked = picks().has("at") ? Number(picks().get("at")) : null;
  const shown = points.find((point) => point.figures && point.at === (hovered ?? picked));
  const figures = shown?.figures ?? charts.last_minute;
  const span = `Charts of the last ${age(points.length * charts.step)}`;
  say("moment", `${span}, and figures ${shown ? `at ${clock(shown.at)}` : "of the last minute"}`);
  patch(byId("charts"), ...Object.keys(CHARTS).map((name) => chart(name, points, figures, { picked, hovered })));
}

function drawFilter(kind, names) {
  const picked = picks().get(kind);
  const listed = [...new Set([...names, ...(picked === null ? [] : [picked])])];
  const option = (value, text) => keyed(value, set(el("option", "", text), { value }));
  const select = byId(kind);
  patch(select, option("*", `All ${kind}s`), ...listed.map((name) => option(`=${name}`, nameOr(name, kind))));
  const value = picked === null ? "*" : `=${picked}`;
  if (select.value !== value) select.value = value;
  select.hidden = !listed.some(Boolean);
}

function groupTable(kind, title, groups) {
  const columns = [[title, "name"], ["Req/s", "number"], ["First token", "number"], ["Hits", "number"], ["Failed", "number"]];
  const rows = Object.entries(groups).sort(([, a], [, b]) => b.requests - a.requests).map(([name, figures]) => {
    const isPicked = picks().get(kind) === name;
    const failed = figures.requests ? (figures.errors + figures.refusals) / figures.requests : null;
    return keyed(`=${name}`, row(isPicked ? "chosen" : "",
      set(el("a", "", nameOr(name, kind)), { href: linkTo({ [kind]: isPicked ? null : name }) }),
      amount(figures.requests),
      duration(figures.first_token?.median),
      percent(figures.cache_hits),
      el("span", figures.errors ? "alarming" : "", failed && failed < 0.005 ? "<1%" : percent(failed))));
  });
  return Object.keys(groups).some(Boolean) && el("div", "card sheet", table(kind, columns, rows));
}

function drawRequests(requests) {
  const at = picks().get("at");
  patch(byId("picked"), at && set(el("a", "pick", `ended at ${clock(Number(at))} ×`), { href: linkTo({ at: null }) }));
  const wait = (request) => request.first_token ?? request.seconds;
  if (at) requests.sort((a, b) => wait(b) - wait(a)); // the request behind a peak comes first
  const shown = picks().has("more") ? requests : requests.slice(0, FEW_REQUESTS);
  const more = requests.length - shown.length;
  patch(byId("requests"), requests.length
    ? el("div", "card sheet",
      requestList(shown, opened, ({ id, ended_at: ended }) => linkTo({ request: id, ended })),
      more && set(el("a", "more faint", `Show ${plural(more, "more request")}`), { href: linkTo({ more: 1 }) }))
    : el("p", "card faint", "No request has ended in this time."));
}

// An open request is looked up once, so that it stays when the router has forgotten it. Clients
// may reuse an id, so a row's link also has the time of the request's end.
async function lookUp(get, listed) {
  const [id, ended] = [picks().get("request"), picks().get("ended")];
  const asked = `${id} ${ended}`;
  if (!id) return null;
  if (opened?.asked === asked && !opened.error) return opened;
  const found = listed.find((request) => request.id === id && request.ended_at === Number(ended));
  return { ...(found ?? (await get(`requests/${encodeURIComponent(id)}`)).body), asked };
}

function drawOpened(request) {
  const isNew = request && request.asked !== opened?.asked;
  const close = linkTo({ request: null, ended: null });
  opened = request;
  patch(byId("waterfall"), opened?.error
    ? el("p", "card title faint", el("span", "", opened.error.message), set(el("a", "close", "Close"), { href: close }))
    : opened && waterfall(opened, close));
  if (isNew) byId("waterfall").scrollIntoView({ block: "nearest" });
}

// `get` fetches a route. This gives false if the server has no traffic to show.
export async function updateTraffic(get) {
  const asked = location.hash;
  const filter = new URLSearchParams([...picks()].filter(([name]) => ["model", "tenant"].includes(name)));
  const { status, body } = await get(`traffic?${filter}`);
  byId("traffic").hidden = status !== 200;
  byId("no-traffic").hidden = status === 200;
  if (status !== 200) {
    say("why-no-traffic", status === 404 ? "Only a router's page shows it." : `Not shown: ${body.error.message}.`);
    return false;
  }
  const at = Number(picks().get("at"));
  if (at > 0) {
    filter.set("since", at);
    filter.set("until", at + body.step);
  }
  filter.set("limit", MOST_REQUESTS);
  const listed = (await get(`requests?${filter}`)).body.requests ?? [];
  const request = await lookUp(get, listed);
  if (asked !== location.hash) return true; // a later update is under way
  charts = body;
  drawCharts();
  drawFilter("model", Object.keys(body.models));
  drawFilter("tenant", Object.keys(body.tenants));
  const tables = [groupTable("model", "Model", body.models), groupTable("tenant", "Tenant", body.tenants)];
  patch(byId("groups"), ...(tables.some(Boolean) ? tables : [el("p", "card faint", "No requests.")]));
  drawOpened(request);
  drawRequests(listed);
  return true;
}

function timeUnder({ target, clientX }) {
  const plot = target.closest(".plot");
  if (!plot) return null;
  const { left, width } = plot.getBoundingClientRect();
  return pointAt(plot.dataset.chart, pointsOf(charts), clientX - left, width).at;
}

function hover(at) {
  if (at === hovered) return;
  hovered = at;
  drawCharts();
}

function pickTime(at) {
  location.hash = linkTo({ at: String(at) === picks().get("at") ? null : at });
}

const plots = byId("charts");
plots.addEventListener("pointermove", (event) => hover(timeUnder(event)));
plots.addEventListener("pointerleave", () => hover(null));
plots.addEventListener("click", (event) => timeUnder(event) && pickTime(timeUnder(event)));
plots.addEventListener("keydown", ({ key }) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const points = pointsOf(charts);
  const index = points.findIndex((point) => String(point.at) === picks().get("at"));
  const next = move && (index < 0 ? points.at(-1) : points[index + move]);
  if (next) pickTime(next.at);
});
for (const kind of ["model", "tenant"]) {
  byId(kind).addEventListener("change", ({ target: { value } }) => {
    location.hash = linkTo({ [kind]: value === "*" ? null : value.slice(1) });
  });
}
byId("requests").addEventListener("click", ({ target }) => {
  if (!target.closest("a")) target.closest("tr")?.querySelector("a")?.click();
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = linkTo({ request: byId("request-id").value.trim(), ended: null });
  byId("request-id").value = "";
});
