/**
 * A notebook's saved outputs in, its findings out, each tied to a cell.
 * A card carries its findings in the output's metadata, so nothing here needs a kernel.
 */
import type { ICellModel, ICodeCellModel } from "@jupyterlab/cells";

const VERSION = 1;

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
  return lines
    .flatMap((text, index) => (text.trim() === code ? [index + 1] : []))
    .sort((a, b) => Math.abs(a - mark.line) - Math.abs(b - mark.line))
    .at(0);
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

/** Execution counts repeat after a restart and change when a cell runs again, so the text has the last word. */
function homeOf(mark: Mark, carrier: ICodeCellModel, cells: ICodeCellModel[]): ICellModel | undefined {
  if (mark.cell === null) return undefined;
  const counted = cells.filter((cell) => cell.executionCount === mark.cell);
  return [...counted, carrier, ...cells].find((cell) => locate(mark, linesOf(cell)) !== undefined);
}

/** Metadata comes from a file that anyone may have written: keep only what has the right shape. */
function parse(metadata: unknown): { summaries: { name: string; summary: string }[]; marks: Mark[] } {
  const { version, units, marks } = fields(metadata);
  if (version !== VERSION || !Array.isArray(units) || !Array.isArray(marks)) return { summaries: [], marks: [] };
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
