// Polls the server, and asks for the key whenever the server wants one.

import { KeyError, call, forgetKey, hasKey, setKey } from "./api.js";
import { setUpChat } from "./chat.js";
import { showHealth, showStatus } from "./cluster.js";
import { byId, update } from "./dom.js";
import { Scrapes } from "./metrics.js";
import { createPlots } from "./plots.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 10_000;

const scrapes = new Scrapes();
let plots = [];
let shownConfig = null;

const now = () => performance.now() / 1000;

async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) })).text();
}

function configure(text) {
  if (text === shownConfig) return;
  shownConfig = text;
  const config = JSON.parse(text);
  document.title = `${config.model} · podserve`;
  update(byId("model"), config.model);
  update(byId("hardware"), config.hardware);
  plots = createPlots(config.generates);
  setUpChat(config);
}

async function refresh() {
  // Each time, since a new deployment may take this one's place while the page is open.
  configure(await get("ui/config"));
  byId("dashboard").hidden = false;
  const [statusText, metricsText] = await Promise.all([get("status"), get("metrics")]);
  const [status, time] = [JSON.parse(statusText), now()];
  showStatus(status);
  scrapes.add(metricsText, time, JSON.stringify(status.scheduler));
  const failovers = status.failovers.map((failover) => time - failover.seconds_ago);
  for (const plot of plots) plot.add(time, scrapes, failovers);
}

function showOutage(message) {
  byId("outage").hidden = !message;
  update(byId("outage"), message);
  byId("overview").classList.toggle("stale", Boolean(message));
}

async function askForKey() {
  update(byId("login-error"), hasKey() ? "The server does not accept that key." : "");
  forgetKey();
  byId("dashboard").hidden = byId("health").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
  await new Promise((resolve) => {
    byId("login").onsubmit = (event) => resolve(event.preventDefault());
  });
  setKey(byId("key").value.trim());
  byId("login").reset();
  byId("login").hidden = true;
}

for (;;) {
  try {
    await refresh();
    showOutage("");
  } catch (error) {
    if (error instanceof KeyError) {
      showOutage("");
      await askForKey();
      continue;
    }
    showOutage(`${error.message} The page keeps trying.`);
    showHealth("No status", "bad");
    for (const plot of plots) plot.add(now(), null, null);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
