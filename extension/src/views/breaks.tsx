/** Where compiled code hands over to Python, dearest first, so that the top row is the one to fix. */
import { seconds, whole } from "../format";
import { lineKey, useBoard } from "../links";
import { Badge, Explained, Folded, functionColumn, lineColumn, moduleColumn, Share } from "../parts/pieces";
import { Table } from "../parts/table";
import type { BreakRow } from "../report";
import { ratio } from "../rows";

export function BreaksView() {
  const { report } = useBoard();
  const { breaks, boundaries, fallbacks } = report;
  return (
    <>
      {breaks.length > 0 ? (
        <BreakTable label="Graph breaks" rows={breaks} />
      ) : (
        <p class="jitnb-empty">No graph breaks.</p>
      )}
      {fallbacks.length > 0 && (
        <>
          <h3>Ran uncompiled</h3>
          <Table
            label="Fallbacks"
            rows={fallbacks}
            columns={[
              lineColumn(),
              functionColumn(report),
              { title: "Cause", value: (row) => row.kind, cell: (row) => <Badge tone="fallback">{row.kind}</Badge> },
              {
                title: "Why",
                value: (row) => `${row.reason} ${row.culprit}`,
                cell: (row) => <Explained text={row.reason} note={row.culprit && `The culprit is ${row.culprit}.`} />,
              },
            ]}
          />
        </>
      )}
      {boundaries.length > 0 && (
        <Folded title={`Native by design, with nothing to fix (${boundaries.length})`}>
          <BreakTable label="Boundaries" rows={boundaries} />
        </Folded>
      )}
    </>
  );
}

function BreakTable({ label, rows }: { label: string; rows: BreakRow[] }) {
  const { report, related } = useBoard();
  const share = (row: BreakRow) =>
    ratio(row.seconds, report.functions.find(({ id }) => id === row.function_id)?.seconds ?? 0);
  return (
    <Table
      label={label}
      rows={[...rows].sort((a, b) => b.count - a.count)}
      rankBy="Cost"
      isLit={(row) => related.lines.has(lineKey(row))}
      columns={[
        lineColumn(),
        functionColumn(report),
        moduleColumn(rows),
        {
          title: "Why, and what to try",
          value: (row) => `${row.reason} ${row.hint} ${row.kind}`,
          cell: (row) => <Explained text={row.reason + inLibrary(row)} note={row.hint} />,
        },
        { title: "Count", numeric: true, value: (row) => row.count, cell: (row) => whole(row.count) },
        {
          title: "Cost",
          help: "Time spent in Python from here to the next graph, over all calls",
          numeric: true,
          value: (row) => row.seconds,
          cell: (row) => seconds(row.seconds),
        },
        {
          title: "Share",
          help: "Of its function's time",
          numeric: true,
          value: share,
          cell: (row) => <Share share={share(row)} tone="break" />,
        },
      ]}
    />
  );
}

function inLibrary({ stack, file }: BreakRow): string {
  return stack.length > 0 && stack[0].file !== file ? ` (in ${stack[0].where})` : "";
}
