/** What must hold for compiled code to be reused, by variable; and the variants that hold those guards. */
import { useMemo, useState } from "preact/hooks";

import { count, whole } from "../format";
import { lineKey, useBoard } from "../links";
import { Listing } from "../parts/code";
import { Badge, Folded, functionColumn, graphTag, LineLink, lineColumn, Toggle } from "../parts/pieces";
import { Table } from "../parts/table";
import type { GuardRow, VariantRow } from "../report";
import { groupBy, sum } from "../rows";

/** Variants are numbered within their function, from 1: "f0.v2" is V3. */
const variantTag = (id: string) => `V${Number(id.slice(id.lastIndexOf("v") + 1)) + 1}`;

const isOfModel = (guard: GuardRow) => /\bself\b/.test(guard.name);

interface Variable extends Pick<GuardRow, "function" | "name"> {
  /** Each sentence, as it occurs in every variant that has it. */
  sentences: GuardRow[][];
}

export function GuardsView() {
  const { report, related, selection } = useBoard();
  const [withRoutine, setWithRoutine] = useState(false);
  const variables = useMemo(() => {
    const guards = report.guards.filter((row) => withRoutine || !row.routine);
    // Arguments and globals change, and a model's hundreds of attributes seldom do.
    guards.sort((a, b) => Number(isOfModel(a)) - Number(isOfModel(b)));
    return [...groupBy(guards, (row) => `${row.function_id} ${row.name}`).values()].map((rows): Variable => ({
      ...rows[0],
      sentences: [...groupBy(rows, (row) => row.text).values()],
    }));
  }, [report.guards, withRoutine]);
  const hits = (variable: Variable) => sum(variable.sentences.flat(), (row) => row.hits);

  return (
    <>
      <div class="jitnb-toolbar">
        <Toggle isOn={withRoutine} onChange={setWithRoutine}>
          Show {count(report.guards.filter((row) => row.routine).length, "routine guard")}
        </Toggle>
        <span class="jitnb-spacer" />
        <span class="jitnb-muted">
          <code>jitnb.report(f).would_recompile(*args)</code> tries them without running.
        </span>
      </div>
      <Table
        label="Guards"
        rows={variables}
        isLit={({ sentences }) => sentences.flat().some((row) => selection.line && related.lines.has(lineKey(row)))}
        columns={[
          { title: "Variable", value: (row) => row.name, cell: (row) => <code>{row.name}</code> },
          functionColumn(report),
          {
            title: "Must hold (line, hits by variant)",
            value: ({ sentences }) => sentences.map(([row]) => `${row.text} ${row.where}`).join(" "),
            cell: ({ sentences }) => sentences.map(drawSentence),
          },
          { title: "Hits", numeric: true, value: hits, cell: (row) => whole(hits(row)) },
        ]}
      />
      <Folded title={`Variants (${report.variants.length})`}>
        <Variants />
      </Folded>
    </>
  );
}

function drawSentence(rows: GuardRow[]) {
  return (
    <div class="jitnb-sentence" data-routine={rows[0].routine}>
      <span>{rows[0].text}</span>
      <LineLink place={rows[0]} />
      {rows.map((row) => (
        <Badge>
          {variantTag(row.variant)} ×{whole(row.hits)}
        </Badge>
      ))}
    </div>
  );
}

function Variants() {
  const { report } = useBoard();
  const [shownId, show] = useState<string>();
  const shown = report.variants.find(({ id }) => id === shownId);
  return (
    <>
      <Table<VariantRow>
        label="Variants"
        rows={report.variants}
        isLit={(row) => row === shown}
        columns={[
          {
            title: "Variant",
            value: (row) => variantTag(row.id),
            cell: (row) => (
              <button class="jitnb-link" title="Show its generated Python" onClick={() => show(row.id)}>
                {variantTag(row.id)}
              </button>
            ),
          },
          functionColumn(report),
          lineColumn("Starts at"),
          { title: "Graph", value: (row) => row.graph && graphTag(row.graph) },
          { title: "Guards", numeric: true, value: (row) => row.guards },
          { title: "Hits", numeric: true, value: (row) => row.hits, cell: (row) => whole(row.hits) },
        ]}
      />
      {shown && <Listing text={shown.source} label={`The generated Python of ${variantTag(shown.id)}`} />}
    </>
  );
}
