// The plots. Each keeps its own points, from the moment that the page was opened.

import { byId, element, svg } from "./dom.js";
import { ago, count, duration, percent, rate } from "./format.js";

const SHOWN_SECONDS = 120;
const RATE_SECONDS = 5;
const QUANTILE_SECONDS = 15;
// The plot's own coordinates, which are stretched to its box.
const SIZE = 100;

const gauge = (name) => (scrapes) => scrapes.gauge(name);
const perSecond = (name) => (scrapes) => scrapes.rate(name, RATE_SECONDS);
const quantiles = (name) => ({
  p50: (scrapes) => scrapes.quantile(name, 0.5, QUANTILE_SECONDS),
  p99: (scrapes) => scrapes.quantile(name, 0.99, QUANTILE_SECONDS),
});

// `least` is the lowest top of the axis, so that an idle server's noise does not fill the plot.
// With `needsOutput`, a plot is only for models that generate, or only for those that do not.
const PLOTS = [
  {
    title: "Output throughput",
    series: { "tokens/s": perSecond("vllm:generation_tokens_total") },
    format: rate,
    least: 10,
    needsOutput: true,
  },
  {
    title: "Time to first token",
    series: quantiles("vllm:time_to_first_token_seconds"),
    format: duration,
    least: 0.01,
    needsOutput: true,
  },
  {
    title: "Inter-token latency",
    series: quantiles("vllm:inter_token_latency_seconds"),
    format: duration,
    least: 0.01,
    needsOutput: true,
  },
  {
    title: "Prompt throughput",
    series: { "tokens/s": perSecond("vllm:prompt_tokens_total") },
    format: rate,
    least: 10,
  },
  {
    title: "Request latency",
    series: quantiles("vllm:e2e_request_latency_seconds"),
    format: duration,
    least: 0.01,
    needsOutput: false,
  },
  {
    title: "Queue",
    series: {
      running: gauge("vllm:num_requests_running"),
      waiting: gauge("vllm:num_requests_waiting"),
    },
    format: count,
    least: 4,
  },
  {
    title: "KV cache",
    series: { "in use": gauge("vllm:kv_cache_usage_perc") },
    format: percent,
    least: 0.01,
  },
];

// A round number that is at least `value`, and whose half is round too.
function axisTop(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

// The stretches of [x, y] points between those that have no value.
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (Number.isNaN(point[1])) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

class Plot {
  #points = [];
  #failovers = [];
  // Where the pointer is, from 0 at the left edge to 1 at the right.
  #pointer = null;

  constructor(spec) {
    this.spec = spec;
    this.values = Object.keys(spec.series).map(() => element("b"));
    this.top = element("span", "axis");
    this.when = element("span", "axis when");
    this.canvas = svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" });
    this.canvas.ariaHidden = "true";
    const legend = Object.keys(spec.series).map((label, index) =>
      element("span", `series-${index}`, this.values[index], element("small", "", label)),
    );
    this.node = element(
      "figure",
      "card plot",
      element("figcaption", "", element("h2", "", spec.title)),
      element("div", "legend", ...legend),
      element("div", "canvas", this.canvas, this.top, this.when),
    );
    this.canvas.onpointermove = (event) => {
      const box = this.canvas.getBoundingClientRect();
      this.#point((event.clientX - box.left) / box.width);
    };
    this.canvas.onpointerleave = () => this.#point(null);
  }

  add(time, scrapes, failovers) {
    const values = Object.values(this.spec.series).map((read) => (scrapes ? read(scrapes) : NaN));
    this.#points.push({ time, values });
    this.#points = this.#points.filter((point) => time - point.time <= SHOWN_SECONDS);
    this.#failovers = failovers ?? this.#failovers;
    this.#draw();
  }

  #point(share) {
    this.#pointer = share;
    if (this.#points.length) this.#draw();
  }

  #draw() {
    const { format, least } = this.spec;
    const now = this.#points.at(-1).time;
    const top = axisTop(Math.max(least, ...this.#points.flatMap((p) => p.values).filter(isFinite)));
    const x = (time) => SIZE * (1 - (now - time) / SHOWN_SECONDS);
    const upright = (time, kind) => svg("path", { class: kind, d: `M${x(time)},0V${SIZE}` });

    const shapes = [svg("path", { class: "grid", d: `M0,0H${SIZE}M0,${SIZE / 2}H${SIZE}` })];
    for (const index of [...this.values.keys()].reverse()) {
      const points = this.#points.map((p) => [x(p.time), SIZE * (1 - p.values[index] / top)]);
      for (const stretch of stretches(points)) {
        const line = `M${stretch.join("L")}h0`;
        const area = `${line}V${SIZE}H${stretch[0][0]}Z`;
        if (!index) shapes.push(svg("path", { class: "area series-0", d: area }));
        shapes.push(svg("path", { class: `line series-${index}`, d: line }));
      }
    }
    const failovers = this.#failovers.filter((time) => now - time <= SHOWN_SECONDS);
    shapes.push(...failovers.map((time) => upright(time, "failover")));

    const wanted = now - (1 - (this.#pointer ?? 1)) * SHOWN_SECONDS;
    const shown = this.#points.find((point) => point.time >= wanted) ?? this.#points.at(-1);
    if (this.#pointer !== null) shapes.push(upright(shown.time, "cursor"));
    this.when.textContent =
      this.#pointer === null ? `last ${SHOWN_SECONDS / 60} min` : ago(now - shown.time);
    shown.values.forEach((value, index) => {
      this.values[index].textContent = Number.isNaN(value) ? "–" : format(value);
    });
    this.top.textContent = format(top);
    this.canvas.replaceChildren(...shapes);
  }
}

export function createPlots(generates) {
  const specs = PLOTS.filter((spec) => (spec.needsOutput ?? generates) === generates);
  const plots = specs.map((spec) => new Plot(spec));
  byId("plots").replaceChildren(...plots.map((plot) => plot.node));
  return plots;
}
