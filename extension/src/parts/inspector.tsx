/** The selection spelled out: its lines, findings, operators and kernels, each a link to the others. */
import type { ComponentChildren } from "preact";

import { seconds } from "../format";
import { lineKey, selectNode, useBoard } from "../links";
import { isOperator, kernelFamily, type Line, type NodeRow, operatorName } from "../report";
import { groupBy, sum } from "../rows";
import { Code } from "./code";
import { Badge, LineLink, Link } from "./pieces";

const MOST_LINKS = 16;

export function Inspector({ invitation }: { invitation?: string }) {
  const { report, related, selection } = useBoard();
  const { node, kernel } = related;
  const isHere = (place: Line) => related.lines.has(lineKey(place));
  const lines = report.lines.filter(isHere);
  if (lines.length === 0 && !node && !kernel) {
    return invitation ? <p class="jitnb-inspector jitnb-muted">{invitation}</p> : null;
  }

  const findings = [
    ...report.breaks.map((row) => ({ ...row, tone: "break", text: row.reason, note: row.hint })),
    ...report.boundaries.map((row) => ({ ...row, tone: "boundary", text: row.reason, note: row.hint })),
    ...report.fallbacks.map((row) => ({ ...row, tone: "fallback", text: row.reason, note: row.culprit })),
    ...report.recompiles.map((row) => {
      const text = row.changes.map((change) => `${change.name}: ${change.old} → ${change.new}`).join(", ");
      return { ...row, tone: "recompile", text, note: row.outcome };
    }),
  ].filter((row) => selection.line && isHere(row));
  const operators = groupBy(
    [...related.nodes].filter((row) => row !== node && isOperator(row)),
    (row) => row.stage,
  );
  // The captured graph says the same as its later stages, and has no kernels to lead to.
  if (operators.size > 1) operators.delete("captured");
  const kernels = report.kernels.filter((row) => related.kernels.has(row.id) && row !== kernel);

  return (
    <div class="jitnb-inspector" role="group" aria-label="Selection">
      {node && (
        <Fact name="Node">
          <Code text={`${node.name} = ${node.op}(${node.inputs.slice(0, 8).join(", ")})`} />
          <span class="jitnb-muted">{[node.type, node.role, node.module].filter(Boolean).join(" · ")}</span>
        </Fact>
      )}
      {lines.length > 0 && (
        <Fact name={lines.length > 1 ? "Lines" : "Line"}>
          {lines.map((line) => (
            <div class="jitnb-place">
              <LineLink place={line} /> <Code text={line.code.trim()} />
            </div>
          ))}
        </Fact>
      )}
      {findings.map(({ tone, text, note }) => (
        <Fact name={<Badge tone={tone}>{tone}</Badge>}>
          <span>{text}</span>
          <span class="jitnb-muted">{note}</span>
        </Fact>
      ))}
      {[...operators].map(([stage, nodes]) => (
        <Fact name={{ forward: "Forward", backward: "Backward" }[stage] ?? "Operators"}>
          <Tally rows={nodes} name={operatorName} link={nodeLink} />
        </Fact>
      ))}
      {kernels.length > 0 && (
        <Fact name={kernels.length > 1 ? "Kernels" : "Kernel"}>
          <Tally
            rows={kernels}
            name={(row) => kernelFamily(row) + (row.phase === "backward" ? " (backward)" : "")}
            link={(rows, text) => (
              <Link to={{ kernel: rows[0].id }} view="kernels">
                {text} <span class="jitnb-muted">{seconds(sum(rows, (row) => row.seconds))}</span>
              </Link>
            )}
          />
        </Fact>
      )}
    </div>
  );
}

function nodeLink([node]: NodeRow[], text: string) {
  return (
    <Link to={selectNode(node)} view={node.stage === "forward" || node.stage === "backward" ? "autograd" : "source"}>
      {text}
    </Link>
  );
}

function Fact({ name, children }: { name: ComponentChildren; children: ComponentChildren }) {
  return (
    <>
      <div class="jitnb-muted">{name}</div>
      <div class="jitnb-fact">{children}</div>
    </>
  );
}

interface TallyProps<Row> {
  rows: Row[];
  name: (row: Row) => string;
  link: (rows: Row[], text: string) => ComponentChildren;
}

/** One link for each name, so that a line which runs in twelve layers does not list everything twelve times. */
function Tally<Row>({ rows, name, link }: TallyProps<Row>) {
  const named = [...groupBy(rows, name)];
  return (
    <span class="jitnb-chips">
      {named.slice(0, MOST_LINKS).map(([text, same]) => link(same, same.length > 1 ? `${text} ×${same.length}` : text))}
      {named.length > MOST_LINKS && <span class="jitnb-muted">and {named.length - MOST_LINKS} more</span>}
    </span>
  );
}
