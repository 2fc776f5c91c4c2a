/** For each function: is it faster than eager, does it agree with it, and has it repaid its compile? */
import { count, seconds, whole } from "../format";
import { useBoard } from "../links";
import { Badge, Bars, Folded, LineLink } from "../parts/pieces";
import { Table } from "../parts/table";
import type { FunctionRow, VerdictRow, VersionRow } from "../report";
import { groupBy, matches, sum } from "../rows";

export function VerdictView() {
  const { report, filter } = useBoard();
  const rows = report.functions.filter((row) => matches(filter, row.name, row.where));
  return rows.length > 0 ? (
    <>
      {rows.map((row) => (
        <Verdict row={row} />
      ))}
    </>
  ) : (
    <p class="jitnb-empty">No function matches “{filter}”.</p>
  );
}

function Verdict({ row }: { row: FunctionRow }) {
  const { report } = useBoard();
  const verdict = report.verdicts.find(({ function_id }) => function_id === row.id);
  const graphs = report.graphs.filter(({ function_id }) => function_id === row.id);
  const versions = report.versions.filter(({ function_id }) => function_id === row.id).reverse();
  const phases = groupBy(
    graphs.flatMap((graph) => Object.entries(graph.phases)),
    ([phase]) => phase,
  );
  const { eager_seconds: eager, compiled_seconds: compiled, calls_to_repay: repay } = verdict ?? {};
  return (
    <section class="jitnb-verdict">
      <div class="jitnb-toolbar">
        <h3>{row.name}</h3>
        <LineLink place={row} />
        {verdict && badges(verdict)}
        <span class="jitnb-spacer" />
        <span class="jitnb-muted">{use(row)}</span>
      </div>
      {verdict?.text && <p>{verdict.text}</p>}
      <div class="jitnb-pair">
        <div>
          <h4>Against eager</h4>
          {eager && compiled ? (
            <Bars
              show={seconds}
              rows={[
                ["Compiled", compiled],
                ["Eager", eager, "plain"],
              ]}
            />
          ) : (
            <p class="jitnb-muted">
              Not measured. Run its cell with <code>%%compile --bench</code>, and <code>--check</code> to compare
              results.
            </p>
          )}
          {repay ? (
            <>
              <h4>
                {row.calls >= repay
                  ? "The compile is repaid"
                  : `${count(repay - row.calls, "more call")} to repay the compile`}
              </h4>
              <Bars
                show={whole}
                rows={[
                  ["Calls so far", row.calls],
                  ["Calls needed", repay, "plain"],
                ]}
              />
            </>
          ) : null}
        </div>
        {phases.size > 0 && (
          <div>
            <h4>Compiled in {seconds(row.compile_seconds)}</h4>
            <Bars
              show={seconds}
              rows={[...phases].map(([phase, parts]) => [phase, sum(parts, ([, time]) => time), "plain"])}
            />
          </div>
        )}
      </div>
      {versions.length > 1 && (
        <Folded title={`Earlier versions (${versions.length - 1})`}>
          <Versions rows={versions} />
          <p class="jitnb-muted">
            <code>jitnb.dashboard(jitnb.report().earlier())</code> shows all that is known from before the last edit.
          </p>
        </Folded>
      )}
      {[...new Set(graphs.flatMap((graph) => graph.notes))].map((note) => (
        <p class="jitnb-muted">{note}</p>
      ))}
    </section>
  );
}

function Versions({ rows }: { rows: VersionRow[] }) {
  const counted = {
    Calls: "calls",
    Graphs: "graphs",
    Breaks: "breaks",
    Recompiles: "recompiles",
    Fallbacks: "fallbacks",
  } as const;
  return (
    <Table<VersionRow>
      label="Versions"
      rows={rows}
      columns={[
        { title: "Version", value: (row) => `${row.version}, ${row.is_earlier ? "earlier" : "current"}` },
        { title: "Line", value: (row) => row.where },
        {
          title: "A call",
          numeric: true,
          value: (row) => row.seconds_per_call,
          cell: (row) => row.calls > 0 && seconds(row.seconds_per_call),
        },
        ...Object.entries(counted).map(([title, name]) => ({
          title,
          numeric: true,
          value: (row: VersionRow) => row[name],
        })),
      ]}
    />
  );
}

function use(row: FunctionRow): string {
  if (row.calls > 0)
    return `${count(row.calls, "call")}, ${seconds(row.seconds_per_call || row.seconds / row.calls)} each`;
  if (row.fallbacks > 0) return "ran uncompiled";
  return row.inlined ? "compiled as part of its callers" : "waiting for a call";
}

function badges({ speedup, calls_to_repay, matches }: VerdictRow) {
  return (
    <>
      {speedup !== null && (
        <Badge tone={calls_to_repay === null ? "break" : "good"}>{speedup.toFixed(2)}× eager's speed</Badge>
      )}
      {matches !== null && (
        <Badge tone={matches ? "good" : "fallback"}>{matches ? "✓ matches eager" : "✗ differs from eager"}</Badge>
      )}
    </>
  );
}
