/** Forward beside backward, linked on hover, and the tensors that pass from one to the other. */
import { useMemo, useState } from "preact/hooks";

import { bytes, count } from "../format";
import { Canvas } from "../graph/canvas";
import { GraphPicker, useShownGraph } from "../graph/picker";
import { counterparts, selectNode, useBoard } from "../links";
import { Listing } from "../parts/code";
import { Inspector } from "../parts/inspector";
import { Bars, Folded, lineColumn, Link, moduleColumn } from "../parts/pieces";
import { Table } from "../parts/table";
import { type GraphRow, type NodeRow, operatorName, type SavedRow } from "../report";
import { groupBy, sum } from "../rows";

export function AutogradView() {
  const { report } = useBoard();
  const differentiated = new Set(
    [...report.nodes.filter((row) => row.stage === "backward"), ...report.saved].map((row) => row.graph),
  );
  const graphs = report.graphs.filter(({ id }) => differentiated.has(id));
  const [{ graph }, show] = useShownGraph(graphs);
  const [lit, setLit] = useState<Set<NodeRow>>();
  if (!graph) return <p class="jitnb-empty">No graph has needed gradients yet.</p>;

  const hover = (nodes: NodeRow[]) =>
    setLit(nodes.length > 0 ? new Set([...nodes, ...counterparts(report, nodes)]) : undefined);
  const recomputed = report.nodes.filter((row) => row.graph === graph.id && row.recomputed).length;
  const kept = report.saved.filter((row) => row.graph === graph.id && !row.is_input).length;
  return (
    <>
      <div class="jitnb-toolbar jitnb-memory">
        <GraphPicker graphs={graphs} value={graph.id} onChange={show} />
        <span>
          {count(kept, "tensor")} saved, {count(recomputed, "operator")} recomputed
          {graph.sizes && `, at the largest sizes so far (${graph.sizes})`}
          {graph.copies > 1 && `, in each of ${graph.copies} layers`}
        </span>
        <span class="jitnb-spacer" />
        <Bars
          show={bytes}
          rows={[
            ["Kept here", graph.saved_bytes],
            ["Eager keeps", graph.eager_saved_bytes, "plain"],
          ]}
        />
      </div>
      <div class="jitnb-pair">
        {["forward", "backward"].map((stage) => (
          <Canvas graph={graph.id} stage={stage} lit={lit} onHover={hover}>
            <h3>{stage}</h3>
          </Canvas>
        ))}
      </div>
      <Inspector invitation="Point at a node to light up its counterparts. Choose one to see its line and kernel." />
      <SavedTensors graph={graph} onHover={hover} />
      {graph.listings.wrapper && (
        <Folded title="The Python that runs these graphs">
          <Listing text={graph.listings.wrapper} label="The run-time wrapper" />
        </Folded>
      )}
    </>
  );
}

function SavedTensors({ graph, onHover }: { graph: GraphRow; onHover: (nodes: NodeRow[]) => void }) {
  const { report, related } = useBoard();
  const nodes = useMemo(
    () => new Map(report.nodes.filter((row) => row.graph === graph.id).map((row) => [`${row.stage} ${row.name}`, row])),
    [report.nodes, graph.id],
  );
  const rows = report.saved.filter((row) => row.graph === graph.id);
  const producers = (row: SavedRow | undefined) => [nodes.get(`forward ${row?.node}`) ?? []].flat();
  const readers = useMemo(() => {
    const backward = [...nodes.values()].filter((node) => node.stage === "backward");
    return groupBy(
      backward.flatMap((node) => node.inputs.map((input) => ({ input, node }))),
      ({ input }) => input,
    );
  }, [nodes]);
  /** The gradient steps that read a saved tensor, or read what is recomputed from it. */
  const consumers = (row: SavedRow) => {
    const reached = new Set(row.consumers.flatMap((name) => nodes.get(`backward ${name}`) ?? []));
    for (const { recomputed, name } of reached) {
      if (recomputed) for (const { node } of readers.get(name) ?? []) reached.add(node);
    }
    return [...reached].filter((node) => !node.recomputed);
  };
  const purpose = (node: NodeRow) => {
    const of = nodes.get(`forward ${node.forward_node}`);
    return of ? of.variable || operatorName(of) : operatorName(node);
  };
  const cost = (row: SavedRow) => (row.is_input ? 0 : row.bytes);
  if (rows.length === 0) return <p class="jitnb-note">Nothing is saved for backward.</p>;

  return (
    <Table<SavedRow>
      label="Saved tensors"
      rows={rows}
      rankBy="Memory"
      isLit={(row) => producers(row).some((node) => related.nodes.has(node))}
      onHover={(row) => onHover(producers(row))}
      columns={[
        {
          title: "Saved tensor",
          value: (row) => row.name,
          cell: (row) => (
            <Link to={{ node: { graph: graph.id, stage: "forward", name: row.node } }}>
              <code>{row.name}</code>
            </Link>
          ),
          footer: () => "Total",
        },
        moduleColumn(rows),
        { title: "Type", value: (row) => row.type, cell: (row) => <code class="jitnb-number">{row.type}</code> },
        lineColumn(),
        {
          title: "For the gradient through",
          value: (row) => consumers(row).map(purpose).join(" "),
          cell: (row) => (
            <span class="jitnb-chips">
              {[...new Map(consumers(row).map((node) => [purpose(node), node]))].map(([text, node]) => (
                <Link to={selectNode(node)}>{text}</Link>
              ))}
            </span>
          ),
        },
        {
          title: "Memory",
          help: "An input or parameter is alive anyway, so saving it costs nothing",
          numeric: true,
          value: cost,
          cell: (row) => (row.is_input ? <span class="jitnb-muted">input, {bytes(row.bytes)}</span> : bytes(row.bytes)),
          footer: (some) => bytes(sum(some, cost)),
        },
      ]}
    />
  );
}
