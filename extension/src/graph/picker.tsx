/** Which graph is on show: the user's pick, until a selection leads to another. */
import { useLayoutEffect, useState } from "preact/hooks";

import { useBoard } from "../links";
import { graphTag } from "../parts/pieces";
import type { GraphRow } from "../report";

export function GraphPicker(props: { graphs: GraphRow[]; value: string; onChange: (id: string) => void }) {
  return (
    <select aria-label="Graph" value={props.value} onChange={(event) => props.onChange(event.currentTarget.value)}>
      {props.graphs.map((graph) => (
        <option value={graph.id}>
          {graph.function} {graphTag(graph.id)} ({graph.ops} ops)
        </option>
      ))}
    </select>
  );
}

export function useShownGraph(graphs: GraphRow[]) {
  const { related, selection } = useBoard();
  const [shown, setShown] = useState({ id: "", stage: "" });
  // At first the largest, which is the model rather than what follows a break.
  const graph = graphs.find(({ id }) => id === shown.id) ?? [...graphs].sort((a, b) => b.ops - a.ops).at(0);
  useLayoutEffect(() => {
    const tied = (related.node ? [related.node] : [...related.nodes]).filter((node) =>
      graphs.some(({ id }) => id === node.graph),
    );
    // Move as little as will show it.
    const inGraph = tied.filter((node) => node.graph === graph?.id);
    const node = inGraph.find(({ stage }) => stage === shown.stage) ?? inGraph.at(0) ?? tied.at(0);
    if (node) setShown({ id: node.graph, stage: node.stage });
  }, [JSON.stringify(selection)]);
  return [{ graph, stage: shown.stage }, (id: string, stage = "") => setShown({ id, stage })] as const;
}
