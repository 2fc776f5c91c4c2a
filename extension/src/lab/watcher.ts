/** Keeps one open notebook's findings current as its cells and outputs change, and its editors marked. */
import type { Cell, ICellModel, ICodeCellModel } from "@jupyterlab/cells";
import type { CodeMirrorEditor } from "@jupyterlab/codemirror";
import type { NotebookPanel } from "@jupyterlab/notebook";

import { showMarks } from "./gutter";
import { collect, type Finding, linesOf, locate, type UnitFindings } from "./marks";

const DELAY_MS = 200;

export class Watcher {
  units: UnitFindings[] = [];
  private timer: number | undefined;
  private readonly known = new WeakSet<Cell>();

  constructor(
    private readonly panel: NotebookPanel,
    private readonly onChange: () => void,
  ) {
    panel.content.modelContentChanged.connect(this.schedule);
    void panel.context.ready.then(this.schedule);
  }

  /** Scroll to a cell, and put the cursor on the finding's line. */
  async reveal(model: ICellModel, finding?: Finding): Promise<void> {
    const notebook = this.panel.content;
    const index = notebook.widgets.findIndex((cell) => cell.model === model);
    if (index < 0) return;
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    await notebook.scrollToItem(index, "smart");
    const cell = notebook.widgets[index];
    await cell.ready;
    const line = (finding && locate(finding, linesOf(model))) ?? 1;
    const position = { line: line - 1, column: Math.max(0, linesOf(model)[line - 1].search(/\S/)) };
    cell.editor?.setCursorPosition(position);
    cell.editor?.focus();
    cell.editor?.revealPosition(position);
  }

  private readonly schedule = (): void => {
    this.timer ??= window.setTimeout(() => this.refresh(), DELAY_MS);
  };

  private refresh(): void {
    this.timer = undefined;
    if (this.panel.isDisposed) return;
    const cells = this.panel.content.widgets;
    this.units = collect(cells.map((cell) => cell.model));
    const findings = this.units.flatMap((unit) => unit.findings);
    for (const cell of cells.filter(({ model }) => model.type === "code")) {
      if (!this.known.has(cell)) {
        this.known.add(cell);
        (cell.model as ICodeCellModel).outputs.changed.connect(this.schedule);
        void cell.ready.then(this.schedule); // a cell gets its editor when it is first drawn
      }
      const view = (cell.editor as CodeMirrorEditor | null)?.editor;
      const marks = findings.flatMap(({ home, ...mark }) => (home === cell.model ? [mark] : []));
      if (view) showMarks(view, marks);
    }
    this.onChange();
  }
}
