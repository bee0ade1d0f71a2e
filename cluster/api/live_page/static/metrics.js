// Recent scrapes of /metrics, and the rates and quantiles that follow from them.

const SAMPLE = /^(vllm:\w+)\{(.*)\} (\S+)$/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
// No window is longer.
const KEPT_SECONDS = 30;

// A Map from a name to its value, or for a histogram's buckets to [bound, count] pairs.
function parse(text) {
  const values = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels, value] = SAMPLE.exec(line) ?? [];
    if (name?.endsWith("_bucket")) {
      const [, , bound] = [...labels.matchAll(LABEL)].find(([, label]) => label === "le");
      if (!values.has(name)) values.set(name, []);
      values.get(name).push([bound === "+Inf" ? Infinity : Number(bound), Number(value)]);
    } else if (name) {
      values.set(name, Number(value));
    }
  }
  return values;
}

export class Scrapes {
  #scrapes = [];
  #source = null;

  // `source` names the scheduler. Counters start again from 0 with each one.
  add(text, time, source) {
    if (source !== this.#source) this.#scrapes = [];
    this.#source = source;
    this.#scrapes = this.#scrapes.filter((each, index, all) => {
      return time - each.time <= KEPT_SECONDS || index === all.length - 1;
    });
    this.#scrapes.push({ time, values: parse(text) });
  }

  gauge(name) {
    return this.#scrapes.at(-1).values.get(name);
  }

  // NaN until there are two scrapes.
  rate(name, seconds) {
    const [first, last] = this.#window(seconds);
    return (last.values.get(name) - first.values.get(name)) / (last.time - first.time);
  }

  // As Prometheus's histogram_quantile. NaN if nothing was observed.
  quantile(name, share, seconds) {
    const [before, after] = this.#window(seconds).map((each) => each.values.get(`${name}_bucket`));
    const buckets = after.map(([bound, total], index) => [bound, total - before[index][1]]);
    const rank = share * buckets.at(-1)[1];
    if (!rank) return NaN;
    const index = buckets.findIndex(([, total]) => total >= rank);
    const [[low, below], [high, total]] = [buckets[index - 1] ?? [0, 0], buckets[index]];
    return high === Infinity ? low : low + ((high - low) * (rank - below)) / (total - below);
  }

  #window(seconds) {
    const last = this.#scrapes.at(-1);
    const first = this.#scrapes.findLast((each) => last.time - each.time >= seconds);
    return [first ?? this.#scrapes[0], last];
  }
}
