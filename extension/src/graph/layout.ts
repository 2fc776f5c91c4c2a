/**
 * Layered drawing of a directed acyclic graph: box widths and edges in, coordinates out.
 * Boxes go in rows, each below all that it reads. Rows are sorted to avoid crossings, then spaced to keep edges straight.
 */

export const BOX_HEIGHT = 38;
const ROW_HEIGHT = 62;
const GAP = 14;
const MARGIN = 16;
const SWEEPS = 6;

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
  row: number;
  x: number;
  above: Slot[];
  below: Slot[];
}

export function layOut(shapes: Shape[]): Layout {
  const rows: Slot[][] = [];
  const addSlot = (row: number, width: number): Slot => {
    const slot: Slot = { width, row, x: 0, above: [], below: [] };
    (rows[row] ??= []).push(slot);
    return slot;
  };
  const join = (upper: Slot, lower: Slot): void => {
    upper.below.push(lower);
    lower.above.push(upper);
  };

  const boxes = assignRows(shapes).map((row, index) => addSlot(row, shapes[index].width));
  // All readers of a value share one lane, so a mask that every layer reads is one line and not twelve.
  const lanes = boxes.map((box) => [box]);
  const links = shapes.flatMap(({ inputs }, to) => inputs.map((from) => ({ from, to })));
  const steps = ({ from, to }: { from: number; to: number }) => boxes[to].row - boxes[from].row;
  for (const link of links) {
    const lane = lanes[link.from];
    while (lane.length < steps(link)) {
      const last = lane[lane.length - 1];
      lane.push(addSlot(last.row + 1, 0));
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
  // Sink a box to just above its first reader where that lengthens no more edges than it shortens.
  // Otherwise every weight of the model would sit in the first row.
  for (let index = shapes.length - 1; index >= 0; index--) {
    if (readers[index].length > 0 && readers[index].length >= shapes[index].inputs.length) {
      rows[index] = Math.min(...readers[index].map((reader) => rows[reader])) - 1;
    }
  }
  return rows;
}

/** Sweep down and up, drawing each slot towards its neighbours in the row just done. */
function arrange(rows: Slot[][]): void {
  for (const row of rows) space(row, () => 0);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const down = sweep % 2 === 0;
    for (const row of down ? rows : [...rows].reverse()) {
      const wishes = new Map(row.map((slot) => [slot, wish(slot, down)]));
      const wished = (slot: Slot) => wishes.get(slot) ?? 0;
      row.sort((a, b) => wished(a) - wished(b));
      space(row, wished);
    }
  }
}

function wish(slot: Slot, down: boolean): number {
  const [ahead, behind] = down ? [slot.above, slot.below] : [slot.below, slot.above];
  // An input has nothing above it to follow: it follows its reader, and must not push the main line of the graph aside.
  const through = ahead.filter((other) => (down ? other.above : other.below).length > 0);
  const guides = [through, ahead, behind].find((slots) => slots.length > 0) ?? [slot];
  return guides.reduce((sum, guide) => sum + guide.x, 0) / guides.length;
}

/** Put a row's slots as near their wishes as they can be without overlapping, by pooling those that collide. */
function space(row: Slot[], wished: (slot: Slot) => number): void {
  const offsets: number[] = [];
  const pools: { size: number; weight: number; sum: number }[] = [];
  row.forEach((slot, index) => {
    offsets.push(index === 0 ? 0 : offsets[index - 1] + (row[index - 1].width + slot.width) / 2 + GAP);
    const weight = slot.above.length > 0 && slot.below.length > 0 ? 50 : 1;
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
