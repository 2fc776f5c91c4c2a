/** The side panel: all that the current notebook compiled, and its findings. Choosing one goes to its line. */
import { Widget } from "@lumino/widgets";
import { render } from "preact";
import { useState } from "preact/hooks";

import { count } from "../format";
import { type Finding, KINDS, linesOf, locate } from "./marks";
import type { Watcher } from "./watcher";

const NO_BREAK = "\u00a0";

export class FindingsPanel extends Widget {
  constructor() {
    super();
    this.id = "jitnb-panel";
    this.addClass("jitnb-panel");
    this.node.role = "region";
    this.node.ariaLabel = "Compiled code";
  }

  present(watcher: Watcher | undefined): void {
    render(<Findings watcher={watcher} />, this.node);
  }
}

function Findings({ watcher }: { watcher: Watcher | undefined }) {
  const [filter, setFilter] = useState("");
  if (!watcher || watcher.units.length === 0) {
    return (
      <>
        <h2>Compiled code</h2>
        <p class="jitnb-panel-note">
          Run a cell that starts with <code>%%compile</code>. Its graph breaks and recompiles will be listed here.
        </p>
      </>
    );
  }
  const all = watcher.units.flatMap((unit) => unit.findings);
  const tally = (kind: Finding["kind"]) => count(all.filter((finding) => finding.kind === kind).length, kind);
  const matches = (...texts: string[]) => texts.join(" ").toLowerCase().includes(filter.toLowerCase());
  return (
    <>
      <h2>Compiled code</h2>
      <p class="jitnb-panel-note">{[tally("break"), tally("recompile")].join(" · ")}</p>
      <input
        type="search"
        placeholder="Filter"
        aria-label="Filter findings"
        value={filter}
        onInput={(event) => setFilter(event.currentTarget.value)}
      />
      {watcher.units.map(({ name, summary, carrier, findings }) => {
        const shown = findings.filter(({ kind, code, inside, message }) => matches(name, kind, code, inside, message));
        return (
          (shown.length > 0 || matches(name)) && (
            <section>
              <button onClick={() => void watcher.reveal(carrier)}>
                <b>{name}</b>
                <small>{summary.replaceAll(" ", NO_BREAK).replaceAll(`|${NO_BREAK}`, "· ")}</small>
              </button>
              {shown.map((finding) => (
                <button class="jitnb-finding" onClick={() => void watcher.reveal(finding.home ?? carrier, finding)}>
                  <span class={`jitnb-mark jitnb-mark-${finding.kind}`} aria-hidden="true">
                    {KINDS[finding.kind].glyph}
                  </span>
                  <small>{heading(finding)}</small>
                  {finding.code && (finding.cell !== null || !finding.inside) && <code>{finding.code.trim()}</code>}
                  {finding.inside && <code title={finding.inside}>{finding.inside}</code>}
                  <span>{finding.message}</span>
                  <small>{finding.hint}</small>
                </button>
              ))}
            </section>
          )
        );
      })}
    </>
  );
}

function heading(finding: Finding): string {
  const { title } = KINDS[finding.kind];
  if (finding.home) return `${title}, line ${locate(finding, linesOf(finding.home)) ?? finding.line}`;
  return finding.cell === null || finding.code === "" ? title : `${title}, line since edited`;
}
