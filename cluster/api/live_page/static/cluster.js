// What /status says: the slices, their replicas and hosts, and the failovers.

import { bar, byId, element, update } from "./dom.js";
import { ago, bytes, percent, plural } from "./format.js";

const TONES = { ready: "good", failed: "bad" };
const AGES = { incoming: "New replica", outgoing: "Old replica" };
const SHOWN_FAILOVERS = 8;

const shortId = (node) => node.slice(0, 8);

export function showHealth(text, tone) {
  Object.assign(byId("health"), { className: `state ${tone}`, hidden: false });
  update(byId("health"), text);
}

export function showStatus(status) {
  const { failovers } = status;
  const replicas = [status, ...status.other_deployments].flatMap(({ replicas, rollout }) =>
    replicas.map((replica) => ({ ...replica, age: AGES[rollout?.state] })),
  );
  byId("rollout").hidden = !status.rollout;
  update(byId("rollout"), status.rollout ? `${status.deployment}: ${status.rollout.detail}` : "");
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const wanted = replicas.filter((replica) => replica.state !== "leaving").length;
  const share = `${ready} of ${plural(wanted, "replica")} ready`;
  if (status.standby) showHealth(`Standby · ${wanted ? share : "a request starts a replica"}`, "busy");
  else if (!status.serving) showHealth(`Not serving · ${share}`, "bad");
  else if (status.paused) showHealth(`Paused · ${share}`, "busy");
  else showHealth(`Serving · ${share}`, ready === wanted ? "good" : "busy");

  const processes = ["scheduler", "supervisor"]
    .filter((name) => status[name])
    .map((name) => `${name} pid ${status[name].pid} on ${shortId(status[name].node)}`);
  update(byId("processes"), [...loadFacts(status), ...processes].join(" · "));

  const slices = [...Map.groupBy(replicas, placeOf)].map(([place, members]) =>
    element("div", "slice", element("h3", "", place), ...members.map(replicaCard)),
  );
  update(byId("slices"), ...slices);
  update(byId("failovers"), ...failovers.slice(-SHOWN_FAILOVERS).reverse().map(failoverRow));
}

function loadFacts({ autoscaling, batch }) {
  const facts = [];
  if (autoscaling) {
    const { min_replicas, max_replicas, load } = autoscaling;
    facts.push(`autoscaling ${min_replicas} to ${max_replicas}, load ${load.toFixed(2)}`);
  }
  if (batch.running || batch.waiting) {
    facts.push(`batches ${batch.running} running, ${batch.waiting} waiting`);
  }
  return facts;
}

function nodesOf(replica) {
  return replica.workers.length ? replica.workers.map((worker) => worker.node) : replica.nodes;
}

function placeOf(replica) {
  if (replica.slice) return `Slice ${replica.slice}`;
  return nodesOf(replica).length ? "CPU hosts" : "Not placed";
}

function replicaCard(replica) {
  const tone = TONES[replica.state] ?? "busy";
  const card = element(
    "article",
    `replica ${tone}`,
    element(
      "div",
      "heading",
      element("h4", "", `${replica.age ?? "Replica"} ${replica.id}`),
      element("span", "muted", `epoch ${replica.epoch}`),
      element("span", `state ${tone}`, replica.state),
    ),
  );
  if (replica.state === "ready" || replica.running) {
    card.append(
      meter("Slots", replica.running / replica.slots, `${replica.running} / ${replica.slots}`),
      meter("KV", replica.kv_usage, percent(replica.kv_usage)),
    );
  }
  if (replica.detail) card.append(element("p", "detail", replica.detail));
  if (replica.state === "starting") {
    card.append(bar(replica.progress ?? 1, replica.progress === null ? "unknown" : ""));
  }
  const hosts = nodesOf(replica).map((node, rank) => hostRow(node, replica.workers[rank]));
  card.append(element("ul", "hosts", ...hosts));
  return card;
}

function meter(label, share, value) {
  return element("div", "meter", element("span", "muted", label), bar(share), value);
}

function hostRow(node, worker) {
  const facts = worker ? [worker.address, `pid ${worker.pid}`, bytes(worker.weight_bytes)] : [];
  const spans = facts.map((fact) => element("span", "muted", fact));
  return element("li", "", element("code", "", shortId(node)), ...spans);
}

function failoverRow(failover) {
  return element(
    "li",
    "",
    element("time", "muted", ago(failover.seconds_ago)),
    element("b", "", `Replica ${failover.replica}`),
    element("span", "reason", failover.reason),
    element("span", "muted", `${plural(failover.requests, "request")} moved`),
  );
}
