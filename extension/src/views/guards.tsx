/** What must hold for compiled code to be reused: first what its variants share, then what tells them apart. */
import { useMemo, useState } from "preact/hooks";

import { count, whole } from "../format";
import { lineKey, useBoard } from "../links";
import { Listing } from "../parts/code";
import { Folded, functionColumn, graphTag, LineLink, lineColumn, Toggle } from "../parts/pieces";
import { Table } from "../parts/table";
import type { GuardRow, VariantRow } from "../report";
import { groupBy, matches, sum } from "../rows";

const SENTENCES_SHOWN = 8;

/** Variants are numbered within their function, from 1: "f0.v2" is V3. */
const variantTag = (id: string) => `V${Number(id.slice(id.lastIndexOf("v") + 1)) + 1}`;

const isOfModel = (guard: GuardRow) => /\bself\b/.test(guard.name);

/** The sentences that exactly these variants check. */
interface Group {
  function: string;
  variants: string;
  hits: number;
  guards: GuardRow[];
}

export function GuardsView() {
  const { report, related, selection, filter } = useBoard();
  const [withRoutine, setWithRoutine] = useState(false);
  const sentences = useMemo(
    () => [...groupBy(report.guards, (row) => `${row.function_id} ${row.text}`).values()],
    [report.guards],
  );
  const shown = sentences.filter(
    ([row]) => (withRoutine || !row.routine) && matches(filter, row.text, row.where, row.function),
  );
  const variantsOf = (rows: GuardRow[]) => [...new Set(rows.map((row) => row.variant))];
  const groups = report.functions.flatMap(({ id, name }) => {
    const all = report.variants.filter((row) => row.function_id === id);
    const own = shown.filter(([row]) => row.function_id === id);
    return [...groupBy(own, (rows) => variantsOf(rows).join()).values()]
      .map((group) => ({ ids: variantsOf(group[0]), guards: group.map(([row]) => row) }))
      .sort((a, b) => b.ids.length - a.ids.length)
      .map(({ ids, guards }): Group => ({
        function: name,
        variants: ids.length === all.length && all.length > 1 ? "all" : ids.map(variantTag).join(", "),
        hits: sum(all, (row) => (ids.includes(row.id) ? row.hits : 0)),
        // Arguments and globals change, and a model's hundreds of attributes seldom do.
        guards: guards.sort((a, b) => Number(isOfModel(a)) - Number(isOfModel(b))),
      }));
  });

  return (
    <>
      <div class="jitnb-toolbar">
        <Toggle isOn={withRoutine} onChange={setWithRoutine}>
          Show {count(sentences.filter(([row]) => row.routine).length, "routine guard")}
        </Toggle>
        <span class="jitnb-spacer" />
        <span class="jitnb-muted">
          <code>jitnb.report(f).would_recompile(*args)</code> tries them without running.
        </span>
      </div>
      <Table
        label="Guards"
        rows={groups}
        isLit={({ guards }) => guards.some((row) => selection.line && related.lines.has(lineKey(row)))}
        columns={[
          { title: "Variants", value: (row) => row.variants },
          functionColumn(report),
          { title: "Hits", numeric: true, value: (row) => row.hits, cell: (row) => whole(row.hits) },
          {
            title: "Must hold",
            value: ({ guards }) => guards.map((row) => `${row.text} ${row.where} ${row.function}`).join(" "),
            cell: ({ guards }) => <Sentences guards={guards} />,
          },
        ]}
      />
      <Folded title={`Variants (${report.variants.length})`}>
        <Variants />
      </Folded>
    </>
  );
}

function Sentences({ guards }: { guards: GuardRow[] }) {
  const draw = (row: GuardRow) => (
    <div class="jitnb-sentence" data-routine={row.routine}>
      <span>{row.text}</span>
      <LineLink place={row} />
    </div>
  );
  const rest = guards.slice(SENTENCES_SHOWN);
  return (
    <>
      {guards.slice(0, SENTENCES_SHOWN).map(draw)}
      {rest.length > 0 && <Folded title={`${whole(rest.length)} more`}>{rest.map(draw)}</Folded>}
    </>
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
