// A reply's tokens, shaded by probability, and the top logprobs of the one that is chosen.

import { bar, byId, element } from "./dom.js";
import { percent } from "./format.js";

const entries = new WeakMap();
let selected = null;

// Quoted, so that spaces and line breaks show.
const spelled = (token) => JSON.stringify(token);

// `entry` is one of a chunk's `logprobs.content`, and `text` what its bytes add to the reply.
export function tokenElement(entry, text) {
  // A word's leading space is not shaded, or it would leave a stub at the end of a line.
  const [, space, rest] = /^( (?=\S))?(.*)$/s.exec(text);
  const node = element("span", "token", space ?? "", element("mark", "", rest));
  node.style.setProperty("--surprise", 1 - Math.exp(entry.logprob));
  node.onpointerenter = () => selectToken(node);
  entries.set(node, entry);
  return node;
}

export function selectToken(node) {
  selected?.classList.remove("selected");
  selected = node;
  node?.classList.add("selected");
  byId("logprobs").replaceChildren(...(node ? rowsOf(entries.get(node)) : []));
}

// Lets the arrow keys step through a reply's tokens.
export function stepWithKeys(reply) {
  reply.tabIndex = 0;
  reply.onkeydown = (event) => {
    const step = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" };
    if (!(event.key in step)) return;
    const next = reply.contains(selected) ? selected[step[event.key]] : reply.firstElementChild;
    if (next) selectToken(next);
  };
}

function rowsOf(entry) {
  const isSampled = (each) => each.token === entry.token && each.logprob === entry.logprob;
  const top = entry.top_logprobs;
  // A sampled token from outside the top takes the last row.
  const candidates = top.some(isSampled) ? top : [...top.slice(0, -1), entry];
  const titles = ["Token", "", "Probability", "Logprob"].map((title) => element("span", "", title));
  const rows = candidates.map((each) =>
    element(
      "div",
      isSampled(each) ? "sampled" : "",
      element("code", "", spelled(each.token)),
      bar(Math.exp(each.logprob)),
      element("span", "", percent(Math.exp(each.logprob))),
      element("span", "logprob", each.logprob.toFixed(3)),
    ),
  );
  return [element("div", "muted", ...titles), ...rows];
}
