/** The user's lines, with a gutter for graph, findings and share of time, beside the graph that they became. */
import { percent, seconds } from "../format";
import { Canvas } from "../graph/canvas";
import { GraphPicker, useShownGraph } from "../graph/picker";
import { lineKey, selectLine, useBoard } from "../links";
import { Code, Listing } from "../parts/code";
import { Inspector } from "../parts/inspector";
import { Choice, Folded, graphTag } from "../parts/pieces";
import { useScrollToLit } from "../parts/scroll";
import type { Line, LineRow } from "../report";
import { groupBy, matches, ratio, sum } from "../rows";

export function SourceView() {
  return (
    <>
      <div class="jitnb-pair">
        <Lines />
        <Graph />
      </div>
      <Inspector invitation="Choose a line or a node to see its operators and kernels." />
    </>
  );
}

function Lines() {
  const { report, related, selection, select, filter } = useBoard();
  const scroller = useScrollToLit();
  const shown = report.lines.filter((row) => matches(filter, row.where, row.code));
  const total = sum(report.lines, (row) => row.seconds);
  const marks: [tone: string, glyph: string, rows: Line[]][] = [
    ["fallback", "▲", report.fallbacks],
    ["break", "◆", report.breaks],
    ["recompile", "↻", report.recompiles],
    ["boundary", "◇", report.boundaries],
  ];
  const marked = marks.map(([tone, glyph, rows]) => ({ tone, glyph, lines: new Set(rows.map(lineKey)) }));
  // One stop for the Tab key; arrows move within.
  const stop = shown.find((row) => related.lines.has(lineKey(row))) ?? shown.at(0);
  const onKeyDown = (event: KeyboardEvent) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const buttons = [...(scroller.current?.querySelectorAll("button") ?? [])];
    const next = buttons[buttons.indexOf(event.target as HTMLButtonElement) + step] as HTMLElement | undefined;
    next?.focus();
    next?.click();
  };

  const drawLine = (row: LineRow, index: number, rows: LineRow[]) => {
    const isLit = related.lines.has(lineKey(row));
    const share = ratio(row.seconds, total);
    return (
      <button
        key={row.line}
        class="jitnb-line"
        data-lit={isLit}
        data-gap={index > 0 && rows[index - 1].line < row.line - 1}
        aria-pressed={isLit}
        tabIndex={row === stop ? 0 : -1}
        onClick={() => select(isLit && selection.line ? {} : selectLine(row))}
      >
        <span
          class="jitnb-heat"
          style={{ "--share": `${share * 100}%` }}
          title={`${seconds(row.seconds)} on this line`}
        >
          {share > 0 && percent(share)}
        </span>
        <span class="jitnb-graphs" title={row.graphs.map(graphTag).join(", ")}>
          {row.graphs.length > 0 && graphTag(row.graphs[0])}
          {row.graphs.length > 1 && "+"}
        </span>
        <span class="jitnb-glyphs">
          {marked
            .filter(({ lines }) => lines.has(lineKey(row)))
            .map(({ tone, glyph }) => (
              <span data-tone={tone} title={tone} role="img" aria-label={tone}>
                {glyph}
              </span>
            ))}
        </span>
        <span class="jitnb-line-number">{row.line}</span>
        <Code text={row.code} />
      </button>
    );
  };

  return (
    <div class="jitnb-source" ref={scroller} onKeyDown={onKeyDown}>
      <div>
        {[...groupBy(shown, (row) => row.file)].map(([file, rows]) => (
          <section key={file}>
            <h4 title={file}>{rows[0].where.replace(/:\d+$/, "")}</h4>
            {rows.map(drawLine)}
          </section>
        ))}
      </div>
      {shown.length === 0 && <p class="jitnb-empty">No line to show.</p>}
    </div>
  );
}

function Graph() {
  const { report } = useBoard();
  const [shown, show] = useShownGraph(report.graphs);
  const { graph } = shown;
  if (!graph) return <p class="jitnb-empty">No graph has been compiled yet.</p>;
  const stages = [...new Set(report.nodes.filter((node) => node.graph === graph.id).map((node) => node.stage))];
  const stage = stages.find((name) => name === shown.stage) ?? stages.at(0) ?? "";
  return (
    <div>
      <Canvas graph={graph.id} stage={stage}>
        <GraphPicker graphs={report.graphs} value={graph.id} onChange={(id) => show(id, stage)} />
        {stages.length > 1 && (
          <Choice label="Stage" options={stages} value={stage} onChange={(name) => show(graph.id, name)} />
        )}
      </Canvas>
      {graph.listings[stage] && (
        <Folded title="As text">
          <Listing text={graph.listings[stage]} label={`The ${stage} graph as text`} />
        </Folded>
      )}
    </div>
  );
}
