// Numbers as the page shows them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => compact.format(value);
export const rate = (value) => count(Math.round(10 * value) / 10);
export const percent = (share) => `${rate(100 * share)}%`;
export const duration = (s) => (s < 1 ? `${rate(1000 * s)} ms` : `${rate(s)} s`);
export const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(value) {
  return value < 2 ** 30 ? `${Math.round(value / 2 ** 20)} MiB` : `${rate(value / 2 ** 30)} GiB`;
}

export function ago(seconds) {
  const [unit, size] = seconds >= 7200 ? ["h", 3600] : seconds >= 120 ? ["min", 60] : ["s", 1];
  return `${Math.round(seconds / size)} ${unit} ago`;
}
