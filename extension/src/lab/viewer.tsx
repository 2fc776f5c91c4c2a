/** Opens a saved report as a dashboard, and follows the file when it is reloaded. */
import { ABCWidgetFactory, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { Widget } from "@lumino/widgets";
import { render } from "preact";

import { SavedReport } from "../saved";

class ReportContent extends Widget {
  constructor(context: DocumentRegistry.Context) {
    super();
    this.addClass("jitnb-viewer");
    const draw = () => render(<SavedReport json={context.model.toString()} />, this.node);
    void context.ready.then(() => {
      if (this.isDisposed) return;
      draw();
      context.model.contentChanged.connect(draw, this);
    });
    this.disposed.connect(() => render(null, this.node));
  }
}

export class ReportViewerFactory extends ABCWidgetFactory<DocumentWidget> {
  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    return new DocumentWidget({ context, content: new ReportContent(context) });
  }
}
