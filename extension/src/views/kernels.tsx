/** Where the time goes: every kernel and library call, with the time between them, so that the rows add up. */
import { useEffect, useState } from "preact/hooks";

import { bytes, count, rate, seconds, whole } from "../format";
import { selectLine, useBoard } from "../links";
import { Listing } from "../parts/code";
import { Inspector } from "../parts/inspector";
import { Badge, Choice, functionColumn, Link, moduleColumn, Share, Toggle } from "../parts/pieces";
import { type Column, Table } from "../parts/table";
import { kernelFamily, type KernelRow } from "../report";
import { groupBy, ratio, sum } from "../rows";

/** Kernels that are alike, or (with none) time spent outside kernels. */
interface Row {
  function: string;
  name: string;
  module: string;
  seconds: number;
  kernels: KernelRow[];
}

export function KernelsView() {
  const { report, related } = useBoard();
  const [isMerged, setMerged] = useState(true);
  const alike = groupBy(report.kernels, (row) =>
    JSON.stringify([row.graph, row.phase, kernelFamily(row), row.module, row.places, row.bytes]),
  );
  const groups = isMerged ? [...alike.values()] : report.kernels.map((kernel) => [kernel]);
  const rows: Row[] = [
    ...groups.map((kernels) => ({ ...kernels[0], kernels, seconds: sum(kernels, (row) => row.seconds) })),
    ...report.overheads.map((row) => ({ ...row, module: "", kernels: [] })),
  ];
  if (rows.length === 0) return <p class="jitnb-empty">No kernel has run yet.</p>;
  const time = (some: Row[]) => sum(some, (row) => row.seconds);
  const total = time(rows);
  const calls = (row: Row) => sum(row.kernels, (kernel) => kernel.calls);
  const kind = ({ kernels }: Row) => kernels.at(0)?.kind ?? "";
  const detailed = report.kernels.length === 1 ? report.kernels[0] : related.kernel;

  return (
    <>
      {alike.size < report.kernels.length && (
        <div class="jitnb-toolbar">
          <Toggle isOn={isMerged} onChange={setMerged}>
            One row for a kernel that repeats in every layer
          </Toggle>
        </div>
      )}
      <Table<Row>
        label="Kernels"
        rows={rows}
        rankBy="Time"
        isLit={(row) => row.kernels.some(({ id }) => related.kernels.has(id))}
        columns={[
          { title: "Kernel", value: (row) => row.name, cell: drawName, footer: () => "Total" },
          functionColumn(report),
          moduleColumn(rows),
          {
            title: "Kind",
            value: kind,
            cell: (row) => kind(row) && <Badge tone={kind(row) === "generated" ? "accent" : ""}>{kind(row)}</Badge>,
          },
          { title: "Phase", value: (row) => row.kernels.at(0)?.phase ?? "" },
          { title: "Line", value: (row) => row.kernels.at(0)?.where ?? "", cell: drawLines },
          { title: "Calls", numeric: true, value: calls, cell: (row) => row.kernels.length > 0 && whole(calls(row)) },
          {
            title: "Time",
            numeric: true,
            value: (row) => row.seconds,
            cell: (row) => seconds(row.seconds),
            footer: (some) => seconds(time(some)),
          },
          {
            title: "Share",
            numeric: true,
            value: (row) => row.seconds,
            cell: (row) => <Share share={ratio(row.seconds, total)} tone={kind(row) ? "accent" : "plain"} />,
            footer: (some) => <Share share={ratio(time(some), total)} tone="plain" />,
          },
          rateColumn("GB/s", "bytes"),
          rateColumn("GFLOP/s", "flops"),
        ]}
      />
      {detailed ? <KernelDetail kernel={detailed} /> : <Inspector invitation="Choose a kernel to read its code." />}
    </>
  );
}

function rateColumn(title: string, work: "bytes" | "flops"): Column<Row> {
  const value = (row: Row) => ratio(sum(row.kernels, (kernel) => kernel[work] * kernel.calls) / 1e9, row.seconds);
  const help = "Estimated from the sizes of the first call";
  return { title, help, numeric: true, value, cell: (row) => value(row) > 0 && rate(value(row)) };
}

function drawName({ name, kernels }: Row) {
  if (kernels.length === 0) return <i class="jitnb-muted">{name}</i>;
  return (
    <span class="jitnb-kernel-name">
      <Link to={{ kernel: kernels[0].id }} title={name}>
        <code>{kernels.length > 1 ? kernelFamily(kernels[0]) : name}</code>
      </Link>
      {kernels.length > 1 && <span class="jitnb-muted">×{kernels.length}</span>}
    </span>
  );
}

function drawLines({ kernels }: Row) {
  const [first, ...others] = kernels.at(0)?.places ?? [];
  return (
    first && (
      <Link to={selectLine(first)} view="source">
        {kernels[0].where}
        {others.length > 0 && <span class="jitnb-muted"> +{others.length}</span>}
      </Link>
    )
  );
}

function KernelDetail({ kernel }: { kernel: KernelRow }) {
  const { listing } = useBoard();
  const [wanted, setWanted] = useState("");
  // A saved report holds a kernel's first language only.
  const languages = listing ? kernel.languages : kernel.languages.slice(0, 1);
  const language = languages.includes(wanted) ? wanted : languages.at(0);
  const [fetched, setFetched] = useState<{ key: string; text?: string }>({ key: "" });
  const key = `${kernel.id} ${kernel.name} ${language}`;
  const held = language === languages[0] ? kernel.source : "";
  useEffect(() => {
    let isWanted = true;
    if (language && !held) void listing?.(kernel.id, language).then((text) => isWanted && setFetched({ key, text }));
    return () => (isWanted = false);
  }, [key]);
  const text = held || (fetched.key === key ? fetched.text : undefined);

  return (
    <section class="jitnb-detail">
      <div class="jitnb-toolbar">
        <h3>
          <code>{kernel.name}</code>
        </h3>
        <span class="jitnb-muted">
          {[
            kernel.calls > 0 && `${seconds(kernel.seconds / kernel.calls)} a call`,
            kernel.bytes > 0 && `${bytes(kernel.bytes)} moved`,
            kernel.flops > 0 && count(kernel.flops, "FLOP"),
          ]
            .filter(Boolean)
            .join(" · ")}
        </span>
        <span class="jitnb-spacer" />
        {language && <Choice label="Language" options={languages} value={language} onChange={setWanted} />}
      </div>
      {kernel.boundary && (
        <p class="jitnb-note">
          <span class="jitnb-muted">Why fusion stopped:</span> {kernel.boundary}
        </p>
      )}
      {text !== undefined && <Listing text={text} label={`${kernel.name} as ${language}`} />}
      {text === undefined && language && listing && (
        <p class="jitnb-empty">
          {fetched.key === key ? `There is no kernel to make the ${language}.` : "Waiting for Python to be free…"}
        </p>
      )}
      <Inspector />
    </section>
  );
}
