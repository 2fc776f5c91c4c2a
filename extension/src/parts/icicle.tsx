/** A tree of amounts in; an icicle out: each box is as wide as its amount, and hangs from the one that holds it. */
import { useState } from "preact/hooks";

import { percent } from "../format";
import { type Selection, useBoard, type ViewName } from "../links";
import { matches } from "../rows";

const NARROWEST = 0.004; // of the full width. A narrower box is drawn only after zooming in

export interface Block {
  id: string;
  label: string;
  detail: string;
  amount: number;
  children: Block[];
  tone?: string;
  /** Where choosing it leads. A box with children zooms instead. */
  link?: [Selection, ViewName];
}

export function Icicle({ root, show }: { root: Block; show: (amount: number) => string }) {
  const { filter, select } = useBoard();
  const [zoomedId, zoom] = useState(root.id);
  const trail = trailTo(root, zoomedId) ?? [root];
  const zoomed = trail[trail.length - 1];
  const box = (block: Block) => {
    const figures = `${show(block.amount)}, ${percent(block.amount / root.amount)}`;
    const text = `${block.label}: ${figures}${block.detail && ` (${block.detail})`}`;
    return (
      <button
        data-tone={block.tone}
        data-dim={!matches(filter, block.label, block.detail)}
        title={text}
        aria-label={text}
        onClick={() => (block.link ? select(...block.link) : block.children.length > 0 && zoom(block.id))}
      >
        <span>
          {block.label} <span class="jitnb-muted">{figures}</span>
        </span>
      </button>
    );
  };
  const below = ({ children, amount }: Block) => (
    <div class="jitnb-icicle-row">
      {children
        .filter((child) => child.amount > zoomed.amount * NARROWEST)
        .map((child) => (
          <div style={{ width: `${(100 * child.amount) / amount}%` }}>
            {box(child)}
            {below(child)}
          </div>
        ))}
    </div>
  );
  return (
    <div class="jitnb-icicle" role="group" aria-label="Modules, by size">
      {trail.map(box)}
      {below(zoomed)}
    </div>
  );
}

function trailTo(block: Block, id: string): Block[] | undefined {
  if (block.id === id && block.children.length > 0) return block.amount > 0 ? [block] : undefined;
  const rest = block.children.map((child) => trailTo(child, id)).find(Boolean);
  return rest && [block, ...rest];
}
