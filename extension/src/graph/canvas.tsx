/** One stage of one graph, drawn: folding, zoom, dragging and the keyboard. */
import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";

import { count } from "../format";
import { selectNode, useBoard } from "../links";
import { isOperator, type NodeRow, operatorName } from "../report";
import { matches } from "../rows";
import { type Box, boxesOf, groups, groupsAround, openAtFirst, outline, type Part } from "./fold";
import { BOX_HEIGHT, layOut } from "./layout";
import { useViewport } from "./viewport";

interface Props {
  graph: string;
  stage: string;
  /** What goes at the left of the toolbar. */
  children: ComponentChildren;
  /** Nodes to light up in place of those tied to the selection, and who hears of those under the pointer. */
  lit?: Set<NodeRow>;
  onHover?: (nodes: NodeRow[]) => void;
}

const ARROWHEAD = "v3m-3-4l3 4l3-4";
const KEYS = "Arrows move, Enter selects or unfolds, Backspace folds, plus and minus zoom, 0 fits.";

export function Canvas({ graph, stage, children, lit, onHover }: Props) {
  const { report, related, selection, select, filter } = useBoard();
  const nodes = useMemo(
    () => report.nodes.filter((node) => node.graph === graph && node.stage === stage),
    [report.nodes, graph, stage],
  );
  const saved = useMemo(
    () => new Set(report.saved.filter((row) => row.graph === graph && stage === "forward").map((row) => row.node)),
    [nodes],
  );
  const parts = useMemo(() => outline(nodes), [nodes]);
  const key = `${graph} ${stage}`;
  const [opened, setOpened] = useState<Record<string, Set<string> | undefined>>({});
  const initially = useMemo(() => openAtFirst(parts), [parts]);
  const open = opened[key] ?? initially;
  const setOpen = (groups: Set<string>) => setOpened({ ...opened, [key]: groups });
  const { boxes, labels, layout } = useMemo(() => {
    const boxes = boxesOf(nodes, parts, open, saved);
    const labels = boxes.map((box) => labelOf(box, saved));
    return {
      boxes,
      labels,
      layout: layOut(boxes.map(({ inputs }, index) => ({ inputs, width: labels[index].width }))),
    };
  }, [parts, open]);

  const viewport = useViewport(layout, key);
  const id = useId();
  // The cursor is a node and not a box, so that it stays put when its surroundings fold or unfold.
  const [cursorName, setCursorName] = useState<string>();
  const cursor = boxes.findIndex((box) => box.id === cursorName || box.nodes.some(({ name }) => name === cursorName));
  const highlighted = boxes.map((box) => box.nodes.some((node) => (lit ?? related.nodes).has(node)));
  const found = boxes.map((box) => filter === "" || box.nodes.some((node) => matches(filter, ...describe(node))));
  const pointerInside = useRef(false);

  const chosen = related.node && nodes.includes(related.node) ? related.node : undefined;
  useLayoutEffect(() => {
    const target = chosen ?? nodes.find((node) => related.nodes.has(node));
    if (!target) return;
    if (chosen?.op !== "output") setCursorName(target.name);
    const around = selection.line ? [] : groupsAround(parts, target);
    if (around.some((group) => !open.has(group))) setOpen(new Set([...open, ...around]));
  }, [JSON.stringify(selection), key]);
  useLayoutEffect(() => viewport.reveal(layout.places[Math.max(cursor, 0)]), [cursorName, opened, key]);
  useLayoutEffect(() => {
    if (lit && !pointerInside.current) viewport.reveal(layout.places[highlighted.indexOf(true)]);
  }, [lit]);
  useLayoutEffect(() => {
    if (filter) viewport.reveal(layout.places[found.indexOf(true)]);
  }, [filter]);

  const moveTo = (box: Box | undefined) => box && setCursorName(box.kind === "output" ? box.id : box.nodes[0].name);
  const activate = (box: Box | undefined) => {
    moveTo(box);
    if (box?.kind === "group") setOpen(new Set([...open, box.id]));
    else if (box) select(box.nodes[0] === chosen ? {} : selectNode(box.nodes[0]));
  };
  const around: Part | undefined = cursor < 0 ? undefined : boxes[cursor].part.parent;
  const fold = () => {
    if (!around) return;
    setOpen(new Set([...open].filter((group) => group !== around.id)));
    setCursorName(around.nodes[0].name);
  };
  const step = (by: number) => {
    const box = boxes[Math.max(0, Math.min(cursor + by, boxes.length - 1))] as Box | undefined;
    moveTo(box);
    onHover?.(box?.nodes ?? []);
  };
  const keys: Record<string, (() => void) | undefined> = {
    ArrowDown: () => step(1),
    ArrowRight: () => step(1),
    ArrowUp: () => step(-1),
    ArrowLeft: () => step(-1),
    Home: () => step(-Infinity),
    End: () => step(Infinity),
    Enter: () => activate(boxes[cursor]),
    " ": () => activate(boxes[cursor]),
    Backspace: fold,
    "+": viewport.zoomIn,
    "=": viewport.zoomIn,
    "-": viewport.zoomOut,
    "0": viewport.fit,
  };
  const everyGroup = useMemo(() => groups(parts).map((part) => part.id), [parts]);
  const isFlat = boxes.every((box) => box.kind !== "group");

  return (
    <div class="jitnb-graph" data-stage={stage}>
      <div class="jitnb-toolbar">
        {children}
        <span class="jitnb-spacer" />
        {everyGroup.length > 0 && (
          <button onClick={() => setOpen(new Set(isFlat ? [] : everyGroup))}>
            {isFlat ? "Fold all" : "Unfold all"}
          </button>
        )}
      </div>
      <div class="jitnb-stage">
        <div
          {...viewport.props}
          class="jitnb-canvas"
          tabIndex={0}
          role="listbox"
          aria-label={`The ${stage} graph. ${KEYS}`}
          aria-activedescendant={cursor < 0 ? undefined : `${id}-${cursor}`}
          onKeyDown={(event) => {
            const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : keys[event.key];
            if (action) event.preventDefault();
            action?.();
          }}
          onMouseEnter={() => (pointerInside.current = true)}
          onMouseLeave={() => {
            pointerInside.current = false;
            onHover?.([]);
          }}
          onBlur={() => onHover?.([])}
        >
          <svg {...viewport.size} viewBox={`0 0 ${layout.width} ${layout.height}`} role="presentation">
            {layout.edges.map(
              ({ from, to, path }, index) =>
                viewport.isNear(layout.places[from].y, layout.places[to].y) && (
                  <path
                    key={index}
                    class="jitnb-edge"
                    data-lit={from === cursor || to === cursor}
                    d={path + ARROWHEAD}
                  />
                ),
            )}
            {boxes.map((box, index) => {
              const { title, detail, width, isSaved, isRecomputed } = labels[index];
              const { x, y } = layout.places[index];
              if (!viewport.isNear(y, y) && index !== cursor) return null;
              return (
                <g
                  key={box.id}
                  id={`${id}-${index}`}
                  class={`jitnb-box jitnb-box-${box.kind}`}
                  role="option"
                  aria-posinset={index + 1}
                  aria-setsize={boxes.length}
                  aria-selected={box.kind !== "group" && box.nodes[0] === chosen}
                  data-lit={highlighted[index]}
                  data-dim={!found[index]}
                  data-cursor={index === cursor}
                  data-saved={isSaved}
                  data-recomputed={isRecomputed}
                  transform={`translate(${x} ${y})`}
                  onClick={() => viewport.wasDragged() || activate(box)}
                  onMouseEnter={() => onHover?.(box.nodes)}
                >
                  <title>
                    {box.kind === "group" ? `${box.part.label}: click to unfold` : describe(box.nodes[0]).join("\n")}
                  </title>
                  {box.kind === "group" && <rect x={3 - width / 2} y={3} width={width} height={BOX_HEIGHT} rx={5} />}
                  <rect x={-width / 2} width={width} height={BOX_HEIGHT} rx={isOperator(box.nodes[0]) ? 5 : 19} />
                  <text y={16}>{title}</text>
                  <text y={30}>{detail}</text>
                </g>
              );
            })}
          </svg>
          {boxes.length === 0 && <p class="jitnb-empty">This graph has no operators.</p>}
        </div>
        {around && (
          <button class="jitnb-fold" onClick={fold}>
            Fold {around.label}
          </button>
        )}
        <div class="jitnb-zoom">
          <button aria-label="Zoom out" onClick={viewport.zoomOut}>
            −
          </button>
          <button aria-label="Zoom in" title="Or Ctrl and the wheel" onClick={viewport.zoomIn}>
            +
          </button>
          <button aria-label="Fit the graph" onClick={viewport.fit}>
            Fit
          </button>
        </div>
      </div>
    </div>
  );
}

function describe(node: NodeRow): string[] {
  const where = node.where && `${node.where}  ${node.code}`;
  return [`${node.name} = ${node.op}`, node.role, node.type, node.module, where].filter(Boolean);
}

function labelOf({ kind, nodes, part }: Box, saved: Set<string>) {
  const [node] = nodes;
  const savedCount = nodes.filter((row) => row.op !== "input" && saved.has(row.name)).length;
  const isSaved = kind !== "group" && saved.has(node.name);
  const isRecomputed = kind === "operator" && node.recomputed;
  const named = node.variable && (node.stage !== "backward" || node.recomputed) ? `${node.variable} = ` : "";
  const [title, ...details] = {
    group: [`+ ${part.label}`, count(part.nodes.length, "operator"), savedCount > 0 && `${savedCount} saved`],
    operator: [named + operatorName(node), node.type, isSaved && "saved", isRecomputed && "recomputed"],
    input: [
      node.role.replace(/^(input|user|parameter|buffer) (self\.)?/, "") || node.name,
      node.type,
      isSaved && "saved",
    ],
    output: [node.role.replace(/\bself\./, "") || "output", node.type],
  }[kind];
  const label = { title: shorten(title || "", 28), detail: shorten(details.filter(Boolean).join(" · "), 36) };
  // The style sheet sets the labels in a monospaced font, so they can be measured by counting.
  return {
    ...label,
    isSaved,
    isRecomputed,
    width: Math.max(label.title.length * 7.3, label.detail.length * 6.1, 40) + 22,
  };
}

/** Keep both ends: paths differ at their start, and parameters at their end. */
function shorten(text: string, most: number): string {
  return text.length <= most ? text : `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}`;
}
