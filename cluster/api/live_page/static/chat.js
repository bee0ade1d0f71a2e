// The chat box.

import { call, chunksOf } from "./api.js";
import { byId, element } from "./dom.js";
import { duration, plural, rate } from "./format.js";
import { selectToken, stepWithKeys, tokenElement } from "./logprobs.js";

const TOP_LOGPROBS = 5;
// The list follows a reply only for a reader who is this near to its end.
const FOLLOW_PIXELS = 40;

let history = [];
// The AbortController of the reply that is under way.
let current = null;

export function setUpChat(config) {
  byId("chat").hidden = !config.generates;
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const text = byId("prompt").value;
    if (current) current.abort();
    else if (text.trim()) send(text, config);
  };
  byId("prompt").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!current) byId("composer").requestSubmit();
  };
  byId("clear").onclick = () => {
    current?.abort();
    history = [];
    byId("messages").replaceChildren();
    selectToken(null);
  };
}

async function send(text, config) {
  const [turns, question, reply] = [history, { role: "user", content: text }, new Reply()];
  byId("messages").append(element("div", "message user", text), reply.node);
  byId("messages").scrollTop = byId("messages").scrollHeight;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  current = new AbortController();
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const body = {
    model: config.model,
    messages: [...turns, question],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    logprobs: true,
    top_logprobs: Math.min(TOP_LOGPROBS, config.max_logprobs),
    stream: true,
  };
  try {
    const response = await call("v1/chat/completions", { body, signal: current.signal });
    for await (const chunk of chunksOf(response)) {
      following(() => chunk.choices.forEach((choice) => reply.add(choice)));
    }
  } catch (error) {
    following(() => (current.signal.aborted ? reply.end("stopped") : reply.fail(error.message)));
  }
  // Some templates refuse two questions in a row, so one with no answer is not kept.
  if (reply.content) turns.push(question, { role: "assistant", content: reply.content });
  current = null;
  byId("send").textContent = "Send";
}

function following(change) {
  const list = byId("messages");
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

class Reply {
  content = "";
  #tokens = element("div", "tokens");
  #summary = element("div", "summary muted", "Waiting for the first token");
  // A character may take several tokens. It shows with the last of them.
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #sentAt = performance.now();
  #firstAt = null;
  #facts = [];

  constructor() {
    this.node = element("div", "message assistant", this.#tokens, this.#summary);
    stepWithKeys(this.#tokens);
  }

  add(choice) {
    this.content += choice.delta.content ?? "";
    for (const entry of choice.logprobs?.content ?? []) {
      const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      this.#tokens.append(tokenElement(entry, text));
      this.#showSpeed();
    }
    if (choice.finish_reason) this.end(choice.finish_reason);
  }

  end(reason) {
    this.#tokens.lastElementChild?.append(this.#decoder.decode());
    this.#summary.textContent = [...this.#facts, reason].join(" · ");
  }

  fail(message) {
    Object.assign(this.#summary, { className: "summary error", textContent: message });
  }

  #showSpeed() {
    const [now, tokens] = [performance.now(), this.#tokens.childNodes.length];
    this.#firstAt ??= now;
    const seconds = (now - this.#firstAt) / 1000;
    this.#facts = [
      plural(tokens, "token"),
      `first after ${duration((this.#firstAt - this.#sentAt) / 1000)}`,
      ...(seconds > 0.1 ? [`${rate((tokens - 1) / seconds)} tokens/s`] : []),
    ];
    this.#summary.textContent = this.#facts.join(" · ");
  }
}
