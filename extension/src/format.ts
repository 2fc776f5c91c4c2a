/** Numbers as people read them. */

function digits(value: number): string {
  return value >= 99.95 ? Math.round(value).toLocaleString("en") : value.toPrecision(3);
}

export function seconds(value: number): string {
  if (value === 0) return "0";
  const size = Math.abs(value);
  const [scale, unit] = size >= 0.9995 ? [1, "s"] : size >= 0.9995e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${value < 0 ? "−" : ""}${digits(size * scale)} ${unit}`;
}

export function bytes(value: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
  return power === 0 ? `${value} B` : `${digits(value / 1000 ** power)} ${" kMGT"[power]}B`;
}

export function percent(share: number): string {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

export function rate(value: number): string {
  return value < 0.01 ? "<0.01" : digits(value);
}

export function whole(value: number): string {
  return value.toLocaleString("en");
}

export function count(value: number, noun: string): string {
  return `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
}
