/** A saved report's JSON in; a dashboard out, or the reason why there can be none. */
import { useErrorBoundary, useMemo, useState } from "preact/hooks";

import { Dashboard } from "./dashboard";
import type { Selection } from "./links";
import { parseReport } from "./parse";

export function SavedReport({ json }: { json: string }) {
  return <Attempt key={json} json={json} />; // new content gets a new try
}

function Attempt({ json }: { json: string }) {
  const [error] = useErrorBoundary() as [unknown, unknown];
  if (!(error instanceof Error)) return <Parsed json={json} />;
  return <p role="alert">This file is not a report that jitnb can show: {error.message}.</p>;
}

function Parsed({ json }: { json: string }) {
  const report = useMemo(() => parseReport(json), [json]);
  const [selection, setSelection] = useState<Selection>({});
  return <Dashboard report={report} selection={selection} onSelect={setSelection} />;
}
