/**
 * A notebook's saved outputs in, its findings out, each tied to a cell.
 * A card carries its findings in the output's metadata, so nothing here needs a kernel.
 */
import type { ICellModel, ICodeCellModel } from "@jupyterlab/cells";

const VERSIONS: unknown[] = [1, 2]; // version 1 has no `copies` and no `inside`

export const KINDS = {
  fallback: { title: "Ran uncompiled", glyph: "▲" },
  break: { title: "Graph break", glyph: "◆" },
  recompile: { title: "Recompile", glyph: "↻" },
};

export interface Mark {
  kind: keyof typeof KINDS;
  unit: string;
  /** The execution count of the cell that holds the line. */
  cell: number | null;
  line: number;
  code: string;
  /** How many lines of that cell had this text. */
  copies: number;
  /** The place and text of the line itself, if that is in an imported file and this line only leads to it. */
  inside: string;
  message: string;
  hint: string;
}

export interface Finding extends Mark {
  /** The cell that holds the line now, if any does. */
  home: ICellModel | undefined;
}

export interface UnitFindings {
  name: string;
  summary: string;
  /** The cell whose output told of it. */
  carrier: ICellModel;
  findings: Finding[];
}

/** The line, from 1, that a mark is about: of those with its text, the nearest to where it was. */
export function locate(mark: Mark, lines: string[]): number | undefined {
  const code = mark.code.trim();
  if (code === "") return undefined;
  const same = lines.flatMap((text, index) => (text.trim() === code ? [index + 1] : []));
  // If one of several like lines has been edited, it may be this one, so no other may take its mark.
  if (same.length < mark.copies) return same.find((line) => line === mark.line);
  return same.sort((a, b) => Math.abs(a - mark.line) - Math.abs(b - mark.line)).at(0);
}

export function linesOf(cell: ICellModel): string[] {
  return cell.sharedModel.getSource().split("\n");
}

export function collect(allCells: Iterable<ICellModel>): UnitFindings[] {
  const cells = [...allCells].filter((cell): cell is ICodeCellModel => cell.type === "code");
  const told = cells.flatMap((carrier) =>
    Array.from({ length: carrier.outputs.length }, (_, index) =>
      parse(carrier.outputs.get(index).metadata.jitnb),
    ).flatMap(({ summaries, marks }) =>
      summaries.map(({ name, summary }) => {
        const own = marks.filter((mark) => mark.unit === name);
        return {
          name,
          summary,
          carrier,
          findings: own.map((mark) => ({ ...mark, home: homeOf(mark, carrier, cells) })),
        };
      }),
    ),
  );
  // A function's own card is kept current. A displayed report is a snapshot, so the last one serves only for want of a card.
  const cards = new Set(told.filter(({ carrier }) => isCompiledCell(carrier)));
  const best = new Map([...told, ...cards].map((unit) => [unit.name, unit]));
  return told.filter((unit) => cards.has(unit) || best.get(unit.name) === unit);
}

function isCompiledCell(cell: ICellModel): boolean {
  return linesOf(cell).some((line) => line.startsWith("%%compile"));
}

/** A running cell has no execution count yet. Counts repeat after a restart, and then the text decides among them. */
function homeOf(mark: Mark, carrier: ICodeCellModel, cells: ICodeCellModel[]): ICellModel | undefined {
  if (mark.cell === null) return undefined;
  const counted = cells.filter((cell) => cell.executionCount === mark.cell);
  const isCarriers = counted.includes(carrier) || (counted.length === 0 && carrier.executionCount === null);
  return (isCarriers ? [carrier] : counted).find((cell) => locate(mark, linesOf(cell)) !== undefined);
}

/** Metadata comes from a file that anyone may have written: keep only what has the right shape. */
function parse(metadata: unknown): { summaries: { name: string; summary: string }[]; marks: Mark[] } {
  const { version, units, marks } = fields(metadata);
  if (!VERSIONS.includes(version) || !Array.isArray(units) || !Array.isArray(marks))
    return { summaries: [], marks: [] };
  return {
    summaries: units.map(fields).map((unit) => ({ name: text(unit.name), summary: text(unit.summary) })),
    marks: marks
      .map(fields)
      .filter((mark) => Object.hasOwn(KINDS, text(mark.kind)))
      .map((mark) => ({
        kind: mark.kind as Mark["kind"],
        unit: text(mark.unit),
        cell: typeof mark.cell === "number" ? mark.cell : null,
        line: typeof mark.line === "number" ? mark.line : 0,
        code: text(mark.code),
        copies: typeof mark.copies === "number" ? mark.copies : 1,
        inside: text(mark.inside),
        message: text(mark.message),
        hint: text(mark.hint),
      })),
  };
}

function fields(value: unknown): Record<string, unknown> {
  return typeof value === "object" && value !== null ? (value as Record<string, unknown>) : {};
}

function text(value: unknown): string {
  return typeof value === "string" ? value : "";
}
