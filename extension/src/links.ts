/** What the user has chosen (a line, a graph node or a kernel) in; all that is tied to it out. */
import { createContext } from "preact";
import { useContext } from "preact/hooks";

import type { KernelRow, Line, NodeRow, Report } from "./report";

export type ViewName = "source" | "breaks" | "recompiles" | "guards" | "modules" | "kernels" | "autograd" | "verdict";

/** Plain data, since the widget shares it with Python and with other widgets. */
export interface Selection {
  line?: Line;
  node?: { graph: string; stage: string; name: string };
  kernel?: string;
}

export interface Related {
  lines: Set<string>;
  nodes: Set<NodeRow>;
  kernels: Set<string>;
  /** The chosen node or kernel itself, if that is what was chosen and it still exists. */
  node?: NodeRow;
  kernel?: KernelRow;
}

export function lineKey({ file, line }: Line): string {
  return `${line}:${file}`;
}

export function selectLine({ file, line }: Line): Selection {
  return { line: { file, line } };
}

export function selectNode({ graph, stage, name }: NodeRow): Selection {
  return { node: { graph, stage, name } };
}

export function relate(report: Report, selection: Selection): Related {
  const { line, node: wanted } = selection;
  if (line) {
    const here = (place: Line) => place.line === line.line && place.file === line.file;
    return {
      lines: new Set([lineKey(line)]),
      nodes: new Set(report.nodes.filter(here)),
      kernels: new Set(report.kernels.filter((kernel) => kernel.places.some(here)).map((kernel) => kernel.id)),
    };
  }
  const node = report.nodes.find(
    ({ graph, stage, name }) => graph === wanted?.graph && stage === wanted.stage && name === wanted.name,
  );
  if (node) {
    const nodes = new Set([node, ...counterparts(report, [node])]);
    const kernels = new Set(report.kernels.filter((kernel) => computes(kernel, node)).map((kernel) => kernel.id));
    return { lines: new Set([lineKey(node)]), nodes, kernels, node };
  }
  const kernel = report.kernels.find(({ id }) => id === selection.kernel);
  return {
    lines: new Set(kernel?.places.map(lineKey)),
    nodes: new Set(report.nodes.filter((row) => kernel && computes(kernel, row))),
    kernels: new Set(kernel ? [kernel.id] : []),
    kernel,
  };
}

/** Several kernels may compute one node: each a part of a concatenation, or each a cheap value for itself. */
function computes(kernel: KernelRow, node: NodeRow): boolean {
  return kernel.graph === node.graph && kernel.phase === node.stage && kernel.nodes.includes(node.name);
}

/** For forward nodes, the backward nodes that differentiate, recompute or receive them; and the other way round. */
export function counterparts(report: Report, nodes: NodeRow[]): NodeRow[] {
  const other = { forward: "backward", backward: "forward" }[nodes.at(0)?.stage ?? ""];
  if (!other) return [];
  const { graph } = nodes[0];
  const saved = new Set(report.saved.filter((row) => row.graph === graph).map((row) => row.node));
  const forwardName = (node: NodeRow) =>
    node.stage === "forward" ? node.name : node.forward_node || (saved.has(node.name) ? node.name : undefined);
  const names = new Set(nodes.flatMap((node) => forwardName(node) ?? []));
  return report.nodes.filter((row) => row.graph === graph && row.stage === other && names.has(forwardName(row) ?? ""));
}

/** What every view is drawn from. */
export interface Board {
  report: Report;
  filter: string;
  selection: Selection;
  related: Related;
  /** Choose something, and turn to `view` if one is named and the dashboard has tabs. */
  select: (selection: Selection, view?: ViewName) => void;
  /** A kernel's code in another language. Only a running kernel can make it: with none, the answer is undefined. */
  listing?: (kernel: string, language: string) => Promise<string | undefined>;
}

export const BoardContext = createContext<Board | null>(null);

export function useBoard(): Board {
  const board = useContext(BoardContext);
  if (!board) throw new Error("A view must be drawn inside a Dashboard.");
  return board;
}
