/** The small things that several views are made of. */
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

import { percent } from "../format";
import { type Selection, selectLine, useBoard, type ViewName } from "../links";
import type { Located, Place, Report } from "../report";
import { Code } from "./code";
import type { Column } from "./table";

export function Link(props: { to: Selection; view?: ViewName; title?: string; children: ComponentChildren }) {
  const { select } = useBoard();
  return (
    <button class="jitnb-link" title={props.title} onClick={() => select(props.to, props.view)}>
      {props.children}
    </button>
  );
}

export function LineLink({ place }: { place: Place }) {
  return place.where ? (
    <Link to={selectLine(place)} view="source" title={place.code.trim()}>
      {place.where}
    </Link>
  ) : null;
}

/** The column that says where a row is, and leads there. */
export function lineColumn<Row extends Place>(title = "Line"): Column<Row> {
  return {
    title,
    value: (row) => `${row.where} ${row.code}`,
    cell: (row) => (
      <div class="jitnb-place">
        <LineLink place={row} /> <Code text={row.code.trim()} />
      </div>
    ),
  };
}

/** Left out when every row would say the same. */
export function functionColumn<Row extends Pick<Located, "function">>(report: Report): Column<Row> | false {
  return report.functions.length > 1 && { title: "Function", value: (row) => row.function };
}

/** Left out when the report knows of no module. Its path may wrap after any dot. */
export function moduleColumn<Row extends { module: string }>(rows: Row[]): Column<Row> | false {
  const cell = (row: Row) => <ModulePath path={row.module} />;
  return rows.some((row) => row.module) && { title: "Module", value: (row) => row.module, cell };
}

export function ModulePath({ path }: { path: string }) {
  return (
    <code class="jitnb-path">
      {path.split(/(?<=\.)/).map((name) => (
        <span>{name}</span>
      ))}
    </code>
  );
}

export function Bar({ share, tone = "accent" }: { share: number; tone?: string }) {
  return (
    <span class="jitnb-bar" data-tone={tone} aria-hidden="true">
      <span style={{ width: `${Math.min(share, 1) * 100}%` }} />
    </span>
  );
}

export function Share({ share, tone }: { share: number; tone?: string }) {
  return (
    <span class="jitnb-share">
      <Bar share={share} tone={tone} />
      <span>{percent(share)}</span>
    </span>
  );
}

/** Amounts side by side, as bars on one scale. */
export function Bars({ rows, show }: { rows: [string, number, string?][]; show: (value: number) => string }) {
  const most = Math.max(...rows.map(([, value]) => value));
  return (
    <div class="jitnb-bars">
      {rows.map(([name, value, tone]) => (
        <>
          <span>{name}</span>
          <Bar share={most > 0 ? value / most : 0} tone={tone} />
          <span class="jitnb-number">{show(value)}</span>
        </>
      ))}
    </div>
  );
}

export function Badge({ tone, children }: { tone?: string; children: ComponentChildren }) {
  return (
    <span class="jitnb-badge" data-tone={tone}>
      {children}
    </span>
  );
}

/** A sentence with a quieter one under it. */
export function Explained({ text, note }: { text: ComponentChildren; note: string }) {
  return (
    <>
      <div>{text}</div>
      {note && <div class="jitnb-muted">{note}</div>}
    </>
  );
}

/** Its content is not built until it is opened. */
export function Folded({ title, children }: { title: string; children: ComponentChildren }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>{title}</summary>
      {isOpen && children}
    </details>
  );
}

export function Choice(props: { label: string; options: string[]; value: string; onChange: (value: string) => void }) {
  return (
    <span class="jitnb-choice" role="group" aria-label={props.label}>
      {props.options.map((option) => (
        <button aria-pressed={option === props.value} onClick={() => props.onChange(option)}>
          {option}
        </button>
      ))}
    </span>
  );
}

export function Toggle(props: { isOn: boolean; onChange: (isOn: boolean) => void; children: ComponentChildren }) {
  return (
    <label>
      <input type="checkbox" checked={props.isOn} onChange={(event) => props.onChange(event.currentTarget.checked)} />
      {props.children}
    </label>
  );
}

/** Graphs are numbered within their function, from 1: "f0.g2" is G3. */
export function graphTag(id: string): string {
  return `G${Number(id.slice(id.lastIndexOf("g") + 1)) + 1}`;
}
