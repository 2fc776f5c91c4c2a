/** What the extension adds to JupyterLab and Jupyter Notebook. */
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { LabIcon } from "@jupyterlab/ui-components";

import { addStyles } from "../styles/add";
import styles from "../styles/lab.css";
import { FindingsPanel } from "./panel";
import { ReportViewerFactory } from "./viewer";
import { Watcher } from "./watcher";

const icon = new LabIcon({
  name: "jitnb:bolt",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161" d="M14 2 4 14h6.5L9 22l11-13h-7z"/></svg>`,
});

const findings: JupyterFrontEndPlugin<void> = {
  id: "jitnb:findings",
  description: "Marks the lines that break or recompile, and lists them in a side panel.",
  autoStart: true,
  optional: [INotebookTracker],
  activate(app, notebooks: INotebookTracker | null) {
    if (!notebooks) return;
    addStyles("lab", styles);
    const panel = new FindingsPanel();
    panel.title.icon = icon;
    panel.title.caption = "Compiled code";

    const watchers = new WeakMap<NotebookPanel, Watcher>();
    const present = () => panel.present(notebooks.currentWidget ? watchers.get(notebooks.currentWidget) : undefined);
    const watch = (notebook: NotebookPanel) => watchers.set(notebook, new Watcher(notebook, present));
    notebooks.forEach(watch);
    notebooks.widgetAdded.connect((_, notebook) => watch(notebook));
    notebooks.currentChanged.connect(present);
    present();
    app.shell.add(panel, "right", { rank: 900 });
  },
};

const viewer: JupyterFrontEndPlugin<void> = {
  id: "jitnb:viewer",
  description: "Opens saved reports as dashboards.",
  autoStart: true,
  activate({ docRegistry }) {
    addStyles("lab", styles);
    const name = "jitnb-report";
    docRegistry.addFileType({ name, displayName: "jitnb report", extensions: [".jitnb.json"], icon });
    docRegistry.addWidgetFactory(
      new ReportViewerFactory({ name: "jitnb report", fileTypes: [name, "json"], defaultFor: [name], readOnly: true }),
    );
  },
};

export const plugins = [findings, viewer];
