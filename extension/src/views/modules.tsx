/** Where a model's time and memory go, along its own tree of modules and down to kernels. */
import { useState } from "preact/hooks";

import { bytes, count, seconds } from "../format";
import { selectLine, useBoard } from "../links";
import { type Block, Icicle } from "../parts/icicle";
import { Badge, Choice, functionColumn, ModulePath, Share } from "../parts/pieces";
import { type Column, Table } from "../parts/table";
import { type FunctionRow, kernelFamily, type ModuleRow, type Report } from "../report";
import { groupBy, ratio, sum } from "../rows";

const MEASURES = ["time", "forward", "backward", "memory"];
const TONES = { "forward kernel": "accent", "backward kernel": "recompile", "Python at a break": "break" };

export function ModulesView() {
  const { report } = useBoard();
  const [measure, setMeasure] = useState("time");
  if (!report.modules.some((row) => row.module)) {
    return <p class="jitnb-empty">This report knows of no module. The Kernels view has its time.</p>;
  }
  const isMemory = measure === "memory";
  const functions = report.functions.map((row) => tree(report, row, measure)).filter((block) => block.amount > 0);
  const root = functions.length === 1 ? functions[0] : branch("", "All functions", "", functions);
  const total = sum(report.modules, (row) => (row.module ? 0 : row.seconds));
  const fallbacks = report.fallbacks.length;
  return (
    <>
      <div class="jitnb-toolbar">
        <Choice label="Measure" options={MEASURES} value={measure} onChange={setMeasure} />
        <span class="jitnb-muted">
          {isMemory ? "What one call keeps for backward." : "Over all calls."} Choose a module to zoom in.
        </span>
        <span class="jitnb-spacer" />
        {!isMemory && Object.entries(TONES).map(([name, tone]) => <Badge tone={tone}>{name}</Badge>)}
      </div>
      {root.amount > 0 ? (
        <Icicle root={root} show={isMemory ? bytes : seconds} />
      ) : (
        <p class="jitnb-empty">{isMemory ? "Nothing is kept for backward." : `No ${measure} has been measured.`}</p>
      )}
      <Table<ModuleRow>
        key={isMemory}
        label="Modules"
        rows={report.modules}
        rankBy={isMemory ? "Kept" : "Time"}
        columns={[
          {
            title: "Module",
            value: (row) => row.module || row.function,
            cell: (row) => <ModulePath path={row.module || row.function} />,
          },
          functionColumn(report),
          { title: "Class", value: classOf },
          amountColumn("Time", "seconds", seconds),
          {
            title: "Share",
            numeric: true,
            value: (row) => row.seconds,
            cell: (row) => <Share share={ratio(row.seconds, total)} />,
          },
          amountColumn("Backward", "backward_seconds", seconds),
          amountColumn("Kept", "saved_bytes", bytes),
          report.breaks.length > 0 && amountColumn("In Python", "python_seconds", seconds),
          report.breaks.length + fallbacks > 0 && { title: "Uncompiled", value: uncompiled },
        ]}
      />
    </>
  );
}

type Amount = "seconds" | "backward_seconds" | "python_seconds" | "saved_bytes";

function amountColumn(title: string, name: Amount, show: (value: number) => string): Column<ModuleRow> {
  return { title, numeric: true, value: (row) => row[name], cell: (row) => row[name] > 0 && show(row[name]) };
}

function classOf(row: ModuleRow): string {
  return row.repeats > 1 ? `${row.kind} ×${row.repeats}` : row.kind;
}

function uncompiled(row: ModuleRow): string {
  return [row.breaks > 0 && count(row.breaks, "break"), row.fallbacks > 0 && count(row.fallbacks, "fallback")]
    .filter(Boolean)
    .join(", ");
}

function branch(id: string, label: string, detail: string, children: Block[]): Block {
  return {
    id,
    label,
    detail,
    children: children.sort((a, b) => b.amount - a.amount),
    amount: sum(children, (child) => child.amount),
  };
}

function tree(report: Report, owner: FunctionRow, measure: string): Block {
  const modules = report.modules.filter((row) => row.function_id === owner.id && row.module);
  const inside = groupBy(modules, (row) => row.module.split(".").slice(0, -1).join("."));
  const leavesIn = groupBy(leaves(report, owner.id, measure), (leaf) => leaf.module);
  const grow = (path: string, label: string, kind: string): Block => {
    const [rows, own] = [inside.get(path) ?? [], leavesIn.get(path) ?? []];
    const name = (row: ModuleRow) => row.module.slice(row.module.lastIndexOf(".") + 1);
    // A list of layers has nothing of its own to show: "h" and "0-11" are one box.
    if (path && rows.length === 1 && own.length === 0 && rows[0].repeats > 1) {
      return grow(rows[0].module, `${label}.${name(rows[0])}`, classOf(rows[0]));
    }
    const children = rows.map((row) => grow(row.module, name(row), classOf(row)));
    return branch(`${owner.id} ${path}`, label, `${path} ${kind}`.trim(), [...children, ...own]);
  };
  return grow("", owner.name, "");
}

function leaves(report: Report, id: string, measure: string): (Block & { module: string })[] {
  const own = <Row extends { function_id: string }>(rows: Row[]) => rows.filter((row) => row.function_id === id);
  const leaf = (module: string, label: string, amount: number, rest: Partial<Block>) => {
    return { id: "", module, label, detail: module, amount, children: [], ...rest };
  };
  if (measure === "memory") {
    const copies = new Map(report.graphs.map((graph) => [graph.id, graph.copies]));
    const saved = own(report.saved).filter((row) => !row.is_input && copies.get(row.graph));
    return [...groupBy(saved, (row) => `${row.module} ${row.type}`).values()].map((rows) => {
      const [{ module, type, graph, node }] = rows;
      const amount = sum(rows, (row) => row.bytes * (copies.get(row.graph) ?? 0));
      return leaf(module, type, amount, {
        tone: "good",
        link: [{ node: { graph, stage: "forward", name: node } }, "autograd"],
      });
    });
  }
  const kernels = own(report.kernels).filter(
    (row) => measure === "time" || (row.phase === "backward") === (measure === "backward"),
  );
  const ofKernels = [...groupBy(kernels, (row) => `${row.module} ${row.phase} ${kernelFamily(row)}`).values()].map(
    (rows) => {
      const [first] = rows;
      const isBackward = first.phase === "backward";
      return leaf(
        first.module,
        (isBackward ? "∂ " : "") + kernelFamily(first),
        sum(rows, (row) => row.seconds),
        {
          detail: `${first.module} ${first.kind}, ${first.phase}`,
          tone: TONES[isBackward ? "backward kernel" : "forward kernel"],
          link: [{ kernel: first.id }, "kernels"],
        },
      );
    },
  );
  if (measure === "backward") return ofKernels;
  const ofBreaks = own(report.breaks).map((row) =>
    leaf(row.module, `◆ ${row.reason}`, row.seconds, { tone: "break", link: [selectLine(row), "breaks"] }),
  );
  const between = measure === "time" ? own(report.overheads).filter((row) => row.name !== "Python at breaks") : [];
  return [...ofKernels, ...ofBreaks, ...between.map((row) => leaf("", row.name, row.seconds, { tone: "plain" }))];
}
