/**
 * A graph's nodes in; the boxes to draw out. A model has too many nodes to draw at once, so they fold by module and then by line.
 * Only neighbours in program order fold together, which keeps the folded graph free of cycles.
 */
import { isOperator, type NodeRow } from "../report";
import { groupBy, sum } from "../rows";

/** How many boxes a graph may open to by itself. */
const BUDGET = 36;

/** One operator, or a run of them that can be folded into one box. */
export interface Part {
  id: string;
  label: string;
  nodes: NodeRow[];
  children: Part[];
  parent?: Part;
}

export interface Box {
  id: string;
  kind: "operator" | "group" | "input" | "output";
  /** A group's nodes include the inputs that it hides. */
  nodes: NodeRow[];
  /** For an input or an output: the part that it is drawn beside. */
  part: Part;
  inputs: number[];
}

export function outline(nodes: NodeRow[]): Part[] {
  const steps = nodes.filter(isOperator).map((node) => ({ node, path: pathOf(node) }));
  // A node that is recomputed, or from no line of the user's, is there for the sake of the next: it folds with that.
  for (let index = steps.length - 2; index >= 0; index--) {
    const { node, path } = steps[index];
    if (node.recomputed || path.length === 0) steps[index].path = steps[index + 1].path;
  }
  return split(steps, 0);
}

/** "blocks.0.mlp" at In[3]:8 is ["blocks", "blocks.0", "blocks.0.mlp", "In[3]:8"]. Older reports have "blocks[0]". */
function pathOf(node: NodeRow): string[] {
  const outer = [...node.module.matchAll(/[.[]/g)].map(({ index }) => node.module.slice(0, index));
  return [...outer, node.module, node.where].filter(Boolean);
}

function split(steps: { node: NodeRow; path: string[] }[], depth: number): Part[] {
  const runs: (typeof steps)[] = [];
  for (const step of steps) {
    const run = runs.at(-1);
    if (run && depth < step.path.length && run[0].path[depth] === step.path[depth]) run.push(step);
    else runs.push([step]);
  }
  return runs.map((run) => {
    const nodes = run.map((step) => step.node);
    if (run.length === 1) return { id: nodes[0].name, label: nodes[0].name, nodes, children: [] };
    const inner = split(run, depth + 1);
    const children = inner.length === 1 ? inner[0].children : inner;
    const outer = run[0].path[depth];
    const label = inner.length === 1 && inner[0].label.startsWith(outer) ? inner[0].label : outer;
    const part: Part = { id: `${depth}/${nodes[0].name}`, label, nodes, children };
    for (const child of children) child.parent = part;
    return part;
  });
}

export function groups(parts: Part[]): Part[] {
  return parts.filter((part) => part.children.length > 0).flatMap((part) => [part, ...groups(part.children)]);
}

/** Open a level at a time, so that like layers look alike. A part that holds most of the graph opens regardless. */
export function openAtFirst(parts: Part[]): Set<string> {
  const open = new Set<string>();
  const total = sum(parts, (part) => part.nodes.length);
  for (;;) {
    const shown = visible(parts, open);
    const closed = shown.filter((part) => part.children.length > 0);
    const fits = shown.length + sum(closed, (part) => part.children.length - 1) <= BUDGET;
    const next = fits ? closed : closed.filter((part) => part.nodes.length > total * 0.6);
    if (next.length === 0) return open;
    for (const part of next) open.add(part.id);
  }
}

/** The groups that must be open for `node` to have a box of its own. */
export function groupsAround(parts: Part[], node: NodeRow): string[] {
  const holds = (row: NodeRow) => row === node || (!isOperator(node) && row.inputs.includes(node.name));
  const part = parts.find(({ nodes }) => nodes.some(holds));
  return part && part.children.length > 0 ? [part.id, ...groupsAround(part.children, node)] : [];
}

function visible(parts: Part[], open: Set<string>): Part[] {
  return parts.flatMap((part) => (open.has(part.id) && part.children.length > 0 ? visible(part.children, open) : part));
}

/** Boxes in topological order. A folded group hides the weights that it alone reads, and the gradients that it alone gives. */
export function boxesOf(nodes: NodeRow[], parts: Part[], open: Set<string>, saved: Set<string>): Box[] {
  const shown = visible(parts, open);
  const inputs = new Map(nodes.filter((node) => node.op === "input").map((node) => [node.name, node]));
  const reads = new Map(shown.map((part) => [part, [...new Set(part.nodes.flatMap((node) => node.inputs))]]));
  const readers = groupBy([...reads.values()].flat(), (name) => name);
  const outputs = groupBy(
    nodes.filter((node) => node.op === "output").flatMap((node) => node.inputs.map((name) => ({ node, name }))),
    ({ name }) => name,
  );

  const boxes: Box[] = [];
  const boxOf = new Map<string, number>();
  for (const [part, names] of reads) {
    const isGroup = part.children.length > 0;
    const fresh = names.flatMap((name) => (boxOf.has(name) ? [] : (inputs.get(name) ?? [])));
    const own = fresh.filter((node) => readers.get(node.name)?.length === 1);
    const hidden = isGroup && own.length > 1 ? own : [];
    for (const node of fresh.filter((input) => !hidden.includes(input))) {
      boxOf.set(node.name, boxes.push({ id: node.name, kind: "input", nodes: [node], part, inputs: [] }) - 1);
    }
    const sources = [...new Set(names.flatMap((name) => boxOf.get(name) ?? []))];
    const index = boxes.length;
    boxes.push({
      id: part.id,
      kind: isGroup ? "group" : "operator",
      nodes: [...part.nodes, ...hidden],
      part,
      inputs: sources,
    });
    for (const node of part.nodes) boxOf.set(node.name, index);

    // A tensor saved for backward is marked on its own box, and needs no second one.
    const given = part.nodes.flatMap(({ name }) => (saved.has(name) ? [] : (outputs.get(name)?.at(0) ?? [])));
    for (const { node, name } of isGroup && given.length > 1 ? [] : given) {
      boxes.push({ id: `${node.name}/${name}`, kind: "output", nodes: [node], part, inputs: [index] });
    }
  }
  return boxes;
}
