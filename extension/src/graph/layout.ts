/**
 * Layered drawing of a directed acyclic graph: box widths and edges in, coordinates out.
 * Boxes go in rows, each below all that it reads. Rows are sorted to avoid crossings, then spaced to keep edges straight.
 */

export const BOX_HEIGHT = 38;
const ROW_HEIGHT = 62;
const GAP = 14;
const MARGIN = 16;
const SWEEPS = 6;
const WEIGHTS = { source: 1, lane: 2, box: 4, spine: 10_000 };

/** Boxes come in topological order, and name what they read by position. */
export interface Shape {
  width: number;
  inputs: number[];
}

export interface Layout {
  width: number;
  height: number;
  /** The middle of each box's top edge. */
  places: { x: number; y: number }[];
  edges: { from: number; to: number; path: string }[];
}

/** A place in a row: a box, or (with no width) a value that passes through on its way down. */
interface Slot {
  width: number;
  /** How firmly it keeps its place when others want it. */
  weight: number;
  row: number;
  x: number;
  above: Slot[];
  below: Slot[];
}

export function layOut(shapes: Shape[]): Layout {
  const rows: Slot[][] = [];
  const addSlot = (row: number, width: number, weight: number): Slot => {
    const slot: Slot = { width, weight, row, x: 0, above: [], below: [] };
    (rows[row] ??= []).push(slot);
    return slot;
  };
  const join = (upper: Slot, lower: Slot): void => {
    upper.below.push(lower);
    lower.above.push(upper);
  };

  const chains = chainLengths(shapes);
  const longest = Math.max(...chains);
  const boxes = assignRows(shapes).map((row, index) => {
    const { width, inputs } = shapes[index];
    return addSlot(row, width, WEIGHTS[inputs.length === 0 ? "source" : chains[index] === longest ? "spine" : "box"]);
  });
  // All readers of a value share one lane, so a mask that every layer reads is one line and not twelve.
  const lanes = boxes.map((box) => [box]);
  const links = shapes.flatMap(({ inputs }, to) => inputs.map((from) => ({ from, to })));
  const steps = ({ from, to }: { from: number; to: number }) => boxes[to].row - boxes[from].row;
  for (const link of links) {
    const lane = lanes[link.from];
    while (lane.length < steps(link)) {
      const last = lane[lane.length - 1];
      lane.push(addSlot(last.row + 1, 0, WEIGHTS.lane));
      join(last, lane[lane.length - 1]);
    }
    join(lane[steps(link) - 1], boxes[link.to]);
  }

  arrange(rows.filter(Boolean));
  const slots = rows.flat();
  const left = slots.reduce((least, slot) => Math.min(least, slot.x - slot.width / 2), Infinity);
  for (const slot of slots) slot.x = Math.round(slot.x - left + MARGIN);
  return {
    width: slots.reduce((most, slot) => Math.max(most, slot.x + slot.width / 2), 0) + MARGIN,
    height: Math.max(rows.length - 1, 0) * ROW_HEIGHT + BOX_HEIGHT + 2 * MARGIN,
    places: boxes.map((box) => ({ x: box.x, y: top(box) })),
    edges: links.map((link) => ({ ...link, path: route([...lanes[link.from].slice(0, steps(link)), boxes[link.to]]) })),
  };
}

function assignRows(shapes: Shape[]): number[] {
  const rows: number[] = [];
  const readers: number[][] = shapes.map(() => []);
  shapes.forEach(({ inputs }, index) => {
    rows.push(inputs.reduce((row, input) => Math.max(row, rows[input] + 1), 0));
    for (const input of inputs) readers[input].push(index);
  });
  // Sink each box to just above its first reader. Otherwise every weight of the model would sit in the first row.
  for (let index = shapes.length - 1; index >= 0; index--) {
    if (readers[index].length > 0) rows[index] = Math.min(...readers[index].map((reader) => rows[reader])) - 1;
  }
  return rows;
}

/** Sweep down and up, drawing each slot towards its neighbours in the row just done. */
function arrange(rows: Slot[][]): void {
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const down = sweep % 2 === 0;
    for (const row of down ? rows : [...rows].reverse()) {
      const wishes = new Map(row.map((slot) => [slot, wish(slot, down)]));
      const wished = (slot: Slot) => wishes.get(slot) ?? 0;
      row.sort((a, b) => wished(a) - wished(b) || a.x - b.x);
      space(row, wished);
    }
  }
}

/** The middle of a slot's weightiest neighbours, so that the main line of the graph runs straight. */
function wish(slot: Slot, down: boolean): number {
  const [ahead, behind] = down ? [slot.above, slot.below] : [slot.below, slot.above];
  const neighbours = ahead.length > 0 ? ahead : behind;
  const most = Math.max(...neighbours.map((other) => other.weight));
  const guides = neighbours.filter((other) => other.weight === most);
  return guides.length > 0 ? guides.reduce((sum, guide) => sum + guide.x, 0) / guides.length : slot.x;
}

/** The length of the longest chain of boxes through each box. */
function chainLengths(shapes: Shape[]): number[] {
  const before: number[] = [];
  for (const { inputs } of shapes) before.push(Math.max(0, ...inputs.map((input) => before[input] + 1)));
  const after = shapes.map(() => 0);
  for (let index = shapes.length - 1; index >= 0; index--) {
    for (const input of shapes[index].inputs) after[input] = Math.max(after[input], after[index] + 1);
  }
  return before.map((length, index) => length + after[index]);
}

/** Put a row's slots as near their wishes as they can be without overlapping, by pooling those that collide. */
function space(row: Slot[], wished: (slot: Slot) => number): void {
  const offsets: number[] = [];
  const pools: { size: number; weight: number; sum: number }[] = [];
  row.forEach((slot, index) => {
    offsets.push(index === 0 ? 0 : offsets[index - 1] + (row[index - 1].width + slot.width) / 2 + GAP);
    const { weight } = slot;
    const pool = { size: 1, weight, sum: weight * (wished(slot) - offsets[index]) };
    for (let last = pools.at(-1); last && last.sum / last.weight > pool.sum / pool.weight; last = pools.at(-1)) {
      pool.size += last.size;
      pool.weight += last.weight;
      pool.sum += last.sum;
      pools.pop();
    }
    pools.push(pool);
  });
  let index = 0;
  for (const { size, weight, sum } of pools) {
    for (const end = index + size; index < end; index++) row[index].x = sum / weight + offsets[index];
  }
}

function top(slot: Slot): number {
  return MARGIN + slot.row * ROW_HEIGHT;
}

/** An SVG path that bends between rows and runs straight through them. */
function route(slots: Slot[]): string {
  const bend = (ROW_HEIGHT - BOX_HEIGHT) / 2;
  let x = slots[0].x;
  let path = `M${x} ${top(slots[0]) + BOX_HEIGHT}`;
  for (const slot of slots.slice(1)) {
    // Enter a box on the side that the edge comes from, so that its arrows stay apart.
    const next = slot.x + Math.round(Math.max(-slot.width / 3, Math.min(slot.width / 3, (x - slot.x) / 4)));
    const y = top(slot);
    path += `V${y - 2 * bend}C${x} ${y - bend} ${next} ${y - bend - 4} ${next} ${y - 4}`;
    x = next;
  }
  return path;
}
