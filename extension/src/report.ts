/** The report, as `Report.to_dict()` gives it. `jitnb/reporting/schema.py` defines it; this names what is drawn. */

export interface Line {
  file: string;
  line: number;
}

export interface Place extends Line {
  where: string;
  code: string;
}

interface Owned {
  function: string;
  function_id: string;
}

export type Located = Owned & Place;

/** `stack` holds the lines that lead to it, innermost first. */
export type Finding = Located & { module: string; stack: Place[] };

interface Figures extends Place {
  version: number;
  is_earlier: boolean;
  calls: number;
  seconds: number;
  seconds_per_call: number;
  compile_seconds: number;
  graphs: number;
  breaks: number;
  recompiles: number;
  fallbacks: number;
}

export type VersionRow = Owned & Figures;

export interface FunctionRow extends Figures {
  id: string;
  name: string;
  inlined: boolean;
  gain: string;
}

export interface ModuleRow extends Owned {
  module: string;
  kind: string;
  repeats: number;
  seconds: number;
  backward_seconds: number;
  python_seconds: number;
  saved_bytes: number;
  breaks: number;
  fallbacks: number;
}

export interface GraphRow extends Located {
  id: string;
  name: string;
  backend: string;
  ops: number;
  calls: number;
  seconds: number;
  compile_seconds: number;
  reused: boolean;
  sizes: string;
  copies: number;
  saved_bytes: number;
  eager_saved_bytes: number;
  phases: Record<string, number>;
  listings: Record<string, string>;
  notes: string[];
}

export interface BreakRow extends Finding {
  kind: string;
  reason: string;
  hint: string;
  count: number;
  seconds: number;
}

export interface RecompileRow extends Located {
  graph: string;
  cause: string;
  call: number;
  changes: { name: string; old: string; new: string }[];
  outcome: string;
  caller: string;
  seconds: number;
}

export interface VariantRow extends Located {
  id: string;
  graph: string;
  source: string;
  hits: number;
  guards: number;
}

export interface GuardRow extends Located {
  name: string;
  text: string;
  variant: string;
  hits: number;
  routine: boolean;
}

export interface KernelRow extends Owned {
  id: string;
  graph: string;
  name: string;
  kind: string;
  phase: string;
  module: string;
  where: string;
  boundary: string;
  source: string;
  calls: number;
  seconds: number;
  bytes: number;
  flops: number;
  places: Line[];
  nodes: string[];
  languages: string[];
}

export interface NodeRow extends Located {
  graph: string;
  stage: string;
  name: string;
  op: string;
  inputs: string[];
  type: string;
  variable: string;
  module: string;
  role: string;
  forward_node: string;
  recomputed: boolean;
}

export interface SavedRow extends Located {
  graph: string;
  name: string;
  node: string;
  type: string;
  bytes: number;
  module: string;
  consumers: string[];
  is_input: boolean;
}

export interface LineRow extends Place {
  graphs: string[];
  seconds: number;
}

export interface VerdictRow extends Owned {
  text: string;
  eager_seconds: number | null;
  compiled_seconds: number | null;
  speedup: number | null;
  calls_to_repay: number | null;
  matches: boolean | null;
}

export interface Report {
  functions: FunctionRow[];
  graphs: GraphRow[];
  breaks: BreakRow[];
  boundaries: BreakRow[];
  recompiles: RecompileRow[];
  variants: VariantRow[];
  guards: GuardRow[];
  fallbacks: (Finding & { kind: string; reason: string; culprit: string })[];
  regions: (Located & { name: string; reason: string; reused: boolean })[];
  kernels: KernelRow[];
  overheads: (Owned & { name: string; seconds: number })[];
  nodes: NodeRow[];
  saved: SavedRow[];
  lines: LineRow[];
  verdicts: VerdictRow[];
  modules: ModuleRow[];
  versions: VersionRow[];
}

export const EMPTY: Report = {
  functions: [],
  graphs: [],
  breaks: [],
  boundaries: [],
  recompiles: [],
  variants: [],
  guards: [],
  fallbacks: [],
  regions: [],
  kernels: [],
  overheads: [],
  nodes: [],
  saved: [],
  lines: [],
  verdicts: [],
  modules: [],
  versions: [],
};

/** The rows of one function, and the source files that it runs through. */
export function narrow(report: Report, id: string): Report {
  const { functions, lines, ...owned } = report;
  const tables = Object.fromEntries(
    Object.entries(owned).map(([name, rows]: [string, Owned[]]) => [
      name,
      rows.filter((row) => row.function_id === id),
    ]),
  ) as typeof owned;
  const own = functions.filter((row) => row.id === id);
  const places = [own, tables.nodes, tables.breaks, tables.recompiles, tables.kernels.flatMap((row) => row.places)];
  const files = new Set(places.flat().map((place) => place.file));
  return { ...tables, functions: own, lines: lines.filter((row) => files.has(row.file)) };
}

export function isOperator(node: NodeRow): boolean {
  return node.op !== "input" && node.op !== "output";
}

/** A kernel's name without the number that tells it from its twins in other layers. */
export function kernelFamily(kernel: KernelRow): string {
  return kernel.name.replace(/_\d+$/, "");
}

/** "aten.addmm.default" is "addmm" to a reader. */
export function operatorName(node: NodeRow): string {
  return node.op.replace(/^(torch\.ops\.)?aten\./, "").replace(/\.(default|Tensor|Scalar|int|dim|dim_IntList)$/, "");
}
