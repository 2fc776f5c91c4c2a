/** A report in; its views out, under tabs or one alone. The widget, the saved page and the viewer all draw this. */
import type { FunctionComponent, TargetedKeyboardEvent } from "preact";
import { useErrorBoundary, useId, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";

import { count, seconds } from "./format";
import { type Board, BoardContext, relate, type Selection, type ViewName } from "./links";
import { narrow, type Report } from "./report";
import { sum } from "./rows";
import { addStyles } from "./styles/add";
import styles from "./styles/dashboard.css";
import { AutogradView } from "./views/autograd";
import { BreaksView } from "./views/breaks";
import { GuardsView } from "./views/guards";
import { KernelsView } from "./views/kernels";
import { ModulesView } from "./views/modules";
import { RecompilesView } from "./views/recompiles";
import { SourceView } from "./views/source";
import { VerdictView } from "./views/verdict";

const VIEWS: Record<ViewName, { title: string; View: FunctionComponent; tally?: (report: Report) => number }> = {
  source: { title: "Source", View: SourceView },
  breaks: { title: "Breaks", View: BreaksView, tally: (report) => report.breaks.length + report.fallbacks.length },
  recompiles: { title: "Recompiles", View: RecompilesView, tally: (report) => report.recompiles.length },
  guards: { title: "Guards", View: GuardsView },
  modules: { title: "Modules", View: ModulesView },
  kernels: { title: "Kernels", View: KernelsView },
  autograd: { title: "Autograd", View: AutogradView },
  verdict: { title: "Verdict", View: VerdictView },
};
const NAMES = Object.keys(VIEWS) as ViewName[];

interface Props {
  report: Report;
  /** Show this view alone. */
  only?: ViewName;
  selection: Selection;
  onSelect: (selection: Selection) => void;
  listing?: Board["listing"];
  /** Why the figures have stopped moving, if they have. */
  status?: string;
}

export function Dashboard({ report: whole, only, selection, onSelect, listing, status }: Props) {
  const [tab, setTab] = useState<ViewName>("source");
  const [functionId, setFunctionId] = useState("");
  const [filter, setFilter] = useState("");
  const isNarrowed = whole.functions.some(({ id }) => id === functionId);
  const narrowed = useMemo(() => (isNarrowed ? narrow(whole, functionId) : whole), [whole, functionId]);
  // Nodes change only when something compiles. Keeping the same list until then saves laying graphs out on every tick.
  const nodes = useMemo(() => narrowed.nodes, [whole.nodes, functionId, isNarrowed]);
  const report = useMemo(() => ({ ...narrowed, nodes }), [narrowed]);
  const related = useMemo(() => relate(report, selection), [report, selection]);

  const id = useId();
  const root = useRef<HTMLDivElement>(null);
  const view = only ?? tab;
  const turnTo = (name: ViewName) => {
    setTab(name);
    setFilter("");
    // The link that was followed is about to go, and the keyboard must not lose its place.
    root.current?.querySelector<HTMLElement>(`[role="tab"][data-view="${name}"]`)?.focus({ preventScroll: true });
  };
  const select: Board["select"] = (chosen, target) => {
    onSelect(chosen);
    if (target && target !== view && !only) turnTo(target);
  };
  const onTabKey = (event: KeyboardEvent) => {
    const at = NAMES.indexOf(tab);
    const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % NAMES.length, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    turnTo(NAMES.at(next) ?? tab);
  };
  useLayoutEffect(() => {
    const page = root.current?.getRootNode();
    addStyles("dashboard", styles, page instanceof ShadowRoot ? page : document);
  }, []);

  return (
    <div class="jitnb-board" ref={root} tabIndex={-1} onKeyDown={keepKeys}>
      <header>
        <h2>{only ? VIEWS[only].title : "jitnb"}</h2>
        <span class="jitnb-summary">{only ? "" : summary(report)}</span>
        {whole.functions.length > 1 && (
          <select
            aria-label="Function"
            value={isNarrowed ? functionId : ""}
            onChange={(event) => setFunctionId(event.currentTarget.value)}
          >
            <option value="">All {whole.functions.length} functions</option>
            {whole.functions.map((row) => (
              <option value={row.id}>{row.name}</option>
            ))}
          </select>
        )}
        <input
          type="search"
          placeholder="Filter"
          aria-label="Filter"
          value={filter}
          onInput={(event) => setFilter(event.currentTarget.value)}
        />
      </header>
      {status && (
        <p class="jitnb-news" role="status">
          {status}
        </p>
      )}
      {!only &&
        report.functions.map(
          (row) =>
            row.gain && (
              <p class="jitnb-news">
                <code>{row.name}</code> {row.gain}
              </p>
            ),
        )}
      {!only && (
        <div class="jitnb-tabs" role="tablist" aria-label="Views" onKeyDown={onTabKey}>
          {NAMES.map((name) => {
            const tally = VIEWS[name].tally?.(report) ?? 0;
            return (
              <button
                role="tab"
                data-view={name}
                aria-selected={name === tab}
                aria-controls={id}
                tabIndex={name === tab ? 0 : -1}
                onClick={() => turnTo(name)}
              >
                {VIEWS[name].title} {tally > 0 && <span class="jitnb-tally">{tally}</span>}
              </button>
            );
          })}
        </div>
      )}
      <div class="jitnb-view" id={id} role={only ? "region" : "tabpanel"} aria-label={VIEWS[view].title}>
        <BoardContext.Provider value={{ report, filter, selection, related, select, listing }}>
          {report.functions.length > 0 ? (
            <Shielded key={view} View={VIEWS[view].View} />
          ) : (
            <p class="jitnb-empty">
              Nothing is compiled yet. Start a cell with <code>%%compile</code> and run it.
            </p>
          )}
        </BoardContext.Provider>
      </div>
    </div>
  );
}

/** JupyterLab would take arrows and letters for its commands. It gets those with Ctrl or Cmd, and Escape leaves. */
function keepKeys(event: TargetedKeyboardEvent<HTMLElement>): void {
  if (event.ctrlKey || event.metaKey) return;
  event.stopPropagation();
  if (event.key !== "Escape") return;
  (event.target as HTMLElement).blur();
  event.currentTarget.closest<HTMLElement>(".jp-Cell")?.focus({ preventScroll: true });
}

/** A damaged report costs the view that trips on it, and not the others. */
function Shielded({ View }: { View: FunctionComponent }) {
  const [error] = useErrorBoundary() as [unknown, unknown];
  if (!(error instanceof Error)) return <View />;
  return (
    <p class="jitnb-empty" role="alert">
      This view cannot be drawn from this report ({error.message}).
    </p>
  );
}

function summary({ functions, graphs, breaks, recompiles }: Report): string {
  if (functions.length === 0) return "";
  return [
    ...(functions.length === 1 ? [functions[0].name] : []),
    ...(functions.some((row) => row.is_earlier) ? ["an earlier version"] : []),
    count(graphs.length, "graph"),
    count(breaks.length, "break"),
    count(recompiles.length, "recompile"),
    count(
      sum(functions, (row) => row.calls),
      "call",
    ),
    `compiled in ${seconds(sum(functions, (row) => row.compile_seconds))}`,
  ].join(" · ");
}
