/** Each function's compiles in order: the first, and then what changed to cause every other. */
import { seconds, whole } from "../format";
import { lineKey, useBoard } from "../links";
import { Badge, Explained, Folded, functionColumn, lineColumn } from "../parts/pieces";
import { Table } from "../parts/table";
import type { GraphRow, RecompileRow, Report } from "../report";
import { sum } from "../rows";

const CAUSES: Record<string, string | undefined> = {
  kept: "compiled in an earlier run",
  first: "first compile",
  input: "changed input",
  mode: "changed mode",
  edit: "edit",
};

export function RecompilesView() {
  const { report, related } = useBoard();
  const cause = (row: RecompileRow) => CAUSES[row.cause] ?? row.cause;
  return (
    <>
      {report.recompiles.length === 0 && <p class="jitnb-note">Nothing has recompiled.</p>}
      <Table
        label="Compiles"
        rows={timeline(report)}
        isLit={(row) => related.lines.has(lineKey(row))}
        columns={[
          {
            title: "Call",
            value: (row) => row.call,
            cell: (row) => (
              <span class="jitnb-moment" data-cause={row.cause}>
                {whole(row.call)}
              </span>
            ),
          },
          functionColumn(report),
          {
            title: "Cause",
            value: cause,
            cell: (row) => <Badge tone={["input", "mode"].includes(row.cause) ? "recompile" : ""}>{cause(row)}</Badge>,
          },
          {
            title: "What changed",
            value: (row) => [...row.changes.flatMap((change) => Object.values(change)), row.outcome].join(" "),
            cell: (row) => (
              <Explained text={row.changes.map(row.cause === "edit" ? drawEdit : drawChange)} note={row.outcome} />
            ),
          },
          lineColumn(),
          { title: "Called from", value: (row) => row.caller },
          {
            title: "Cost",
            numeric: true,
            value: (row) => row.seconds,
            cell: (row) => seconds(row.seconds),
            footer: (rows) => seconds(sum(rows, (row) => row.seconds)),
          },
        ]}
      />
      {report.regions.length > 0 && (
        <Folded
          title={`Regions (${report.regions.filter((row) => row.reused).length} of ${report.regions.length} reused)`}
        >
          <Table
            label="Regions"
            rows={report.regions}
            columns={[
              { title: "Region", value: (row) => row.name },
              { title: "Code", value: (row) => (row.reused ? "reused" : "compiled") },
              { title: "Why", value: (row) => row.reason },
              lineColumn(),
            ]}
          />
        </Folded>
      )}
    </>
  );
}

/**
 * The report lists only recompiles. The graphs that none of them made are of the first compile. After an edit, the
 * edit is the first compile, and the graphs that it left alone come before it.
 */
function timeline(report: Report): RecompileRow[] {
  return report.functions
    .filter((row) => row.calls > 0 || row.compile_seconds > 0)
    .flatMap((row) => {
      const later = report.recompiles.filter(({ function_id }) => function_id === row.id);
      const unexplained = report.graphs.filter(
        ({ id, function_id }) => function_id === row.id && !later.some(({ graph }) => graph === id),
      );
      const cost = (graphs: GraphRow[]) => sum(graphs, (graph) => graph.compile_seconds);
      const start = (cause: string, seconds: number): RecompileRow => ({
        ...row,
        ...{ function: row.name, function_id: row.id, graph: "", call: 1, changes: [], outcome: "", caller: "" },
        ...{ cause, seconds },
      });
      const kept = unexplained.filter((graph) => graph.reused);
      const made = unexplained.filter((graph) => !graph.reused);
      // A report of format version 1 does not say which graph a recompile made.
      const rest = Math.max(0, cost(made) - sum(later, (each) => (each.graph ? 0 : each.seconds)));
      const edit = later.find(({ cause }) => cause === "edit");
      return [
        ...(kept.length > 0 ? [start("kept", cost(kept))] : []),
        ...(!edit && (made.length > 0 || kept.length === 0) ? [start("first", rest)] : []),
        ...later.map((each) => (each === edit ? { ...edit, seconds: edit.seconds + rest } : each)),
      ];
    });
}

function drawChange(change: RecompileRow["changes"][number]) {
  return (
    <div class="jitnb-change">
      <code>{change.name}</code> <del>{change.old}</del> → <ins>{change.new}</ins>
    </div>
  );
}

/** The old and the new value of an edit are digests of code, which tell a reader nothing. */
function drawEdit(change: RecompileRow["changes"][number]) {
  return (
    <div>
      <code>{change.name}</code>
    </div>
  );
}
