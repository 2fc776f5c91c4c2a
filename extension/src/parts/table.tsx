/** A table that sorts by any column, obeys the dashboard's filter, and draws a page of rows at a time. */
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

import { whole } from "../format";
import { useBoard } from "../links";
import { matches } from "../rows";
import { useScrollToLit } from "./scroll";

const PAGE = 100;

export interface Column<Row> {
  title: string;
  /** What the column sorts and filters by, and shows unless it has a `cell`. */
  value: (row: Row) => string | number;
  cell?: (row: Row) => ComponentChildren;
  numeric?: boolean;
  help?: string;
  footer?: (rows: Row[]) => ComponentChildren;
}

interface Props<Row> {
  label: string;
  /** In their natural order, which is kept among rows that sort alike. */
  rows: Row[];
  columns: (Column<Row> | false)[];
  /** The title of a numeric column to start with, largest first. */
  rankBy?: string;
  isLit?: (row: Row) => boolean;
  onHover?: (row: Row | undefined) => void;
}

export function Table<Row>({ label, rows, rankBy, isLit, onHover, ...props }: Props<Row>) {
  const { filter } = useBoard();
  const [order, setOrder] = useState({ title: rankBy, descending: true });
  const [limit, setLimit] = useState(PAGE);
  const scroller = useScrollToLit();

  const columns = props.columns.filter((column) => column !== false);
  const words = columns.filter((column) => !column.numeric);
  const kept = rows.filter((row) => filter === "" || matches(filter, ...words.map((column) => column.value(row))));
  const sorter = columns.find((column) => column.title === order.title);
  if (sorter) kept.sort((a, b) => compare(sorter.value(a), sorter.value(b)) * (order.descending ? -1 : 1));
  // A link may lead to rows beyond the page.
  const shown = kept.slice(0, Math.max(limit, isLit ? kept.map(isLit).lastIndexOf(true) + 1 : 0));
  // The column that the rows are ranked by, or else summed by, stays in view however narrow the table's frame.
  const pinned = sorter ?? columns.find((column) => column.numeric && column.footer);
  const align = (column: Column<Row>) =>
    column.numeric ? `jitnb-number${column === pinned ? " jitnb-rank" : ""}` : undefined;
  const sortBy = (column: Column<Row>) =>
    setOrder({ title: column.title, descending: column === sorter ? !order.descending : column.numeric === true });

  return (
    <div class="jitnb-table" ref={scroller}>
      <table aria-label={label}>
        <thead>
          <tr>
            {columns.map((column) => (
              <th
                scope="col"
                class={align(column)}
                aria-sort={column !== sorter ? "none" : order.descending ? "descending" : "ascending"}
              >
                <button title={column.help} onClick={() => sortBy(column)}>
                  {column.title}
                </button>
              </th>
            ))}
          </tr>
        </thead>
        <tbody onMouseLeave={() => onHover?.(undefined)}>
          {shown.map((row) => (
            <tr data-lit={isLit?.(row)} onMouseEnter={() => onHover?.(row)}>
              {columns.map((column) => (
                <td class={align(column)}>{(column.cell ?? column.value)(row)}</td>
              ))}
            </tr>
          ))}
        </tbody>
        {columns.some((column) => column.footer) && kept.length > 0 && (
          <tfoot>
            <tr>
              {columns.map((column) => (
                <td class={align(column)}>{column.footer?.(kept)}</td>
              ))}
            </tr>
          </tfoot>
        )}
      </table>
      {kept.length === 0 && filter !== "" && <p class="jitnb-empty">No row matches “{filter}”.</p>}
      {shown.length < kept.length && (
        <button class="jitnb-more" onClick={() => setLimit(shown.length + 5 * PAGE)}>
          Show more ({whole(kept.length - shown.length)} left)
        </button>
      )}
    </div>
  );
}

const collator = new Intl.Collator("en", { numeric: true }); // In[2] comes before In[10]

function compare(a: string | number, b: string | number): number {
  return typeof a === "number" && typeof b === "number" ? a - b : collator.compare(String(a), String(b));
}
