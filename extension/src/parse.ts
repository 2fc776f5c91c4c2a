/** A saved report's JSON in; the report out. It checks and upgrades as `jitnb/reporting/schema.py` does, by its data. */
import type { Report } from "./report";
import schema from "./schema.json";

type Type = string | Type[] | { [column: string]: Type };
type Tables = Record<string, Record<string, Type> | undefined>;
type Row = Record<string, unknown>;

const VERSIONS = schema.versions as unknown as Tables[];
const BLANKS: Row = schema.blanks;
const PLAIN: Record<string, (value: unknown) => boolean> = {
  str: (value) => typeof value === "string",
  int: Number.isInteger,
  bool: (value) => typeof value === "boolean",
  number: (value) => typeof value === "number",
  "bool?": (value) => value === null || typeof value === "boolean",
  "number?": (value) => value === null || typeof value === "number",
};

/** Throws an error whose message says why `json` is no report. */
export function parseReport(json: string): Report {
  const data: unknown = JSON.parse(json.replace(/^\ufeff/, ""));
  if (!isRow(data) || data.format !== schema.format) throw new Error(`it has no "format": "${schema.format}"`);
  const { version } = data;
  if (typeof version !== "number" || !Number.isInteger(version) || version < 1) {
    throw new Error(`its version is ${JSON.stringify(version)}, which is no version number`);
  }
  const saved = VERSIONS.at(version - 1);
  if (!saved) {
    throw new Error(`it has format version ${version} and this jitnb reads up to ${VERSIONS.length}: upgrade jitnb`);
  }
  const tables = Object.entries(VERSIONS[VERSIONS.length - 1]).map(([table, columns = {}]) => {
    const had = saved[table];
    if (!had) return [table, []];
    if (!Array.isArray(data[table])) throw new Error(`it has no list "${table}"`);
    check(data[table], [had], table);
    const added = Object.keys(columns).filter((column) => !(column in had));
    const blanks = Object.fromEntries(added.map((column) => [column, BLANKS[column]]));
    return [table, (data[table] as Row[]).map((row) => ({ ...row, ...blanks }))];
  });
  return Object.fromEntries(tables) as Report;
}

function isRow(value: unknown): value is Row {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

function check(value: unknown, type: Type, path: string): void {
  const wrong = () => new Error(`${path} cannot be ${JSON.stringify(value).slice(0, 60)}`);
  if (typeof type === "string") {
    if (!PLAIN[type](value)) throw wrong();
  } else if (Array.isArray(type)) {
    if (!Array.isArray(value)) throw wrong();
    value.forEach((item, index) => check(item, type[0], `${path}[${index}]`));
  } else {
    if (!isRow(value)) throw wrong();
    for (const column of Object.keys("*" in type ? value : type)) {
      if (!Object.hasOwn(value, column)) throw new Error(`${path} has no "${column}"`);
      check(value[column], type["*" in type ? "*" : column], `${path}.${column}`);
    }
  }
}
