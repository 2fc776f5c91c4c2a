/** The front end of the ipywidgets widget. `jitnb/notebook/widgets/` holds the other end, and says what the traits mean. */
import { render } from "preact";

import { Dashboard } from "./dashboard";
import type { Selection, ViewName } from "./links";
import { EMPTY, type Report } from "./report";

/** A report's tables, a column at a time. */
type Columns = Record<string, Record<string, unknown[]> | undefined>;

interface Traits {
  _only: ViewName | null;
  _base: Columns;
  _changes: Columns;
  _is_live: boolean;
  selection: Selection;
}

/** As much of anywidget's model as is used. */
interface Model {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  set<Name extends keyof Traits>(name: Name, value: Traits[Name]): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: (message: Reply) => void): void;
  off(event: string, listener: (message: Reply) => void): void;
  /** JupyterLab's knows its kernel. Other hosts' do not. */
  widget_manager?: { kernel?: { id: string; status: string } | null };
}

interface Reply {
  kernel: string;
  language: string;
  text: string;
}

function rowsOf(columns: Record<string, unknown[]>): object[] {
  const entries = Object.entries(columns);
  return (entries.at(0)?.[1] ?? []).map((_, row) =>
    Object.fromEntries(entries.map(([name, values]) => [name, values[row]])),
  );
}

/** Tables with no changes are taken from `unchanged` as they are, so that what was worked out from them still stands. */
function assemble(base: Columns, changes: Columns, unchanged: Report): Report {
  const tables = Object.keys(changes).map((table) => [table, rowsOf({ ...base[table], ...changes[table] })]);
  return { ...unchanged, ...(Object.fromEntries(tables) as Partial<Report>) };
}

const NO_KERNEL =
  "The kernel has stopped or restarted, so these figures are its last. Run the cell again for new ones.";
const KERNEL_POLL_MS = 1000;

/** Aborts when the Python end is gone. A restart is announced, and a shutdown has to be looked for. */
function watchKernel(model: Model, unmounted: AbortSignal): AbortSignal {
  const gone = new AbortController();
  const abort = () => gone.abort();
  const kernel = () => model.widget_manager?.kernel;
  const id = kernel()?.id;
  const timer = setInterval(() => (kernel()?.id !== id || kernel()?.status === "dead") && abort(), KERNEL_POLL_MS);
  unmounted.addEventListener("abort", () => clearInterval(timer));
  if (kernel() === null) abort();
  model.on("comm_live_update", abort);
  return gone.signal;
}

function requestListing(model: Model, gone: AbortSignal, kernel: string, language: string) {
  return new Promise<string | undefined>((resolve) => {
    if (gone.aborted) return resolve(undefined);
    const listen = (reply: Reply) => {
      if (reply.kernel !== kernel || reply.language !== language) return;
      model.off("msg:custom", listen);
      resolve(reply.text);
    };
    gone.addEventListener("abort", () => resolve(undefined));
    model.on("msg:custom", listen);
    model.send({ kernel, language });
  });
}

function mount({ model, el }: { model: Model; el: HTMLElement }): () => void {
  let base: Columns | undefined;
  let unchanged = EMPTY;
  let report = EMPTY;
  const mounted = new AbortController();
  const gone = watchKernel(model, mounted.signal);
  const select = (selection: Selection) => {
    model.set("selection", selection);
    if (!gone.aborted) model.save_changes();
  };
  const draw = () =>
    render(
      <Dashboard
        report={report}
        only={model.get("_only") ?? undefined}
        selection={model.get("selection")}
        onSelect={select}
        listing={
          model.get("_is_live") ? (kernel, language) => requestListing(model, gone, kernel, language) : undefined
        }
        status={gone.aborted && model.get("_is_live") ? NO_KERNEL : undefined}
      />,
      el,
    );
  const update = () => {
    if (base !== model.get("_base")) {
      base = model.get("_base");
      unchanged = assemble({}, base, EMPTY);
    }
    report = assemble(base, model.get("_changes"), unchanged);
    draw();
  };

  const listeners = Object.entries({ "change:_base": update, "change:_changes": update, "change:selection": draw });
  for (const [event, listener] of listeners) model.on(event, listener);
  gone.addEventListener("abort", draw, { signal: mounted.signal });
  el.classList.add("jitnb-widget");
  update();
  return () => {
    for (const [event, listener] of listeners) model.off(event, listener);
    mounted.abort();
    render(null, el);
  };
}

export default { render: mount };
