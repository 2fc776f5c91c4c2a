"""Builds the report's tables (see `schema.py`) from one version of each unit. Every rendering starts from these."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from jitnb.journal.graphs import GraphRecord, NodeRecord
from jitnb.journal.kernels import KernelRecord
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import screened
from jitnb.journal.units import Unit
from jitnb.journal.versions import current
from jitnb.reporting.modules import Folding, module_of, module_rows
from jitnb.reporting.places import label_of, place
from jitnb.reporting.schema import FORMAT, TABLES, VERSION, Facts, Row
from jitnb.reporting.source_lines import source_lines
from jitnb.reporting.verdict import verdict
from jitnb.reporting.versions import figures, gain


def collect(units: Sequence[Unit], *, sources: bool = True, brief: bool = False) -> Facts:
    """Without `sources` the text of kernels and variants is left empty. `brief` also leaves out the graphs' nodes."""
    facts: Facts = {"format": FORMAT, "version": VERSION, **{table: [] for table in TABLES}}
    for index, unit in enumerate(units):
        _UnitRows(facts, unit, f"f{index}", sources and not brief, not brief).add_all()
    facts["lines"] = source_lines(facts)
    for table in ("breaks", "boundaries"):
        facts[table].sort(key=lambda row: (row["file"], row["line"]))
    return facts


class Follower:
    """Makes the tables of the journal's own units for a live display, but only when they would differ from the last."""

    def __init__(self) -> None:
        self._seen: object = None
        self._labels: dict[str, str] = {}  # of the files that the tables name. A cell gets a new one each time it runs

    def is_behind(self, units: Sequence[Unit]) -> bool:
        return _fingerprint(units) != self._seen or any(label_of(file) != was for file, was in self._labels.items())

    def collect(self, units: Sequence[Unit], *, sources: bool = True, brief: bool = False) -> Facts:
        seen, versions = _fingerprint(units), list(map(current, units))
        facts = collect(versions, sources=sources, brief=brief)
        files = {row["file"] for table in ("lines", "variants", "guards") for row in facts[table]}
        files |= {each.caller.file for version in versions for each in version.recompiles if each.caller}
        files |= {each.origin.file for version in versions for each in version.history.earlier}
        self._seen, self._labels = seen, {file: label_of(file) for file in files}
        return facts


def _fingerprint(units: Sequence[Unit]) -> tuple[tuple[object, ...], ...]:
    return tuple(
        (
            *(id(unit), unit.trial, unit.origin, unit.version, unit.calls, unit.call_number),
            any(map(unit.history.is_used, unit.history.inlined_in)),
            *(unit.graphs_compiled, len(unit.trial.eager), len(unit.trial.compiled)),
            *(len(unit.variants), len(unit.breaks), len(unit.recompiles), len(unit.fallbacks)),
            # The last kernel of a graph is of its backward, which is compiled and run outside any call.
            *((graph.comparison, graph.kernels[-1].clock()[0] if graph.kernels else 0) for graph in list(unit.graphs)),
        )
        for unit in units
    )


def kernel_listing(units: Sequence[Unit], kernel_id: str, language: str) -> str:
    """A kernel's code in one of its row's `languages`. Assembly and PTX are made only when asked for."""
    for index, unit in enumerate(units):
        for graph_id, graph in _graphs(unit, f"f{index}"):
            for candidate, kernel in _kernels(graph, graph_id):
                if candidate != kernel_id:
                    continue
                if language not in kernel.listings:
                    raise LookupError(
                        f"kernel {kernel_id} has no {language} listing, only {', '.join(kernel.listings)}"
                    )
                return kernel.listings[language]()
    raise LookupError(f"the report has no kernel {kernel_id!r}")


def _graphs(unit: Unit, unit_id: str) -> Iterator[tuple[str, GraphRecord]]:
    return ((f"{unit_id}.g{index}", graph) for index, graph in enumerate(list(unit.graphs)))


def _kernels(graph: GraphRecord, graph_id: str) -> Iterator[tuple[str, KernelRecord]]:
    return ((f"{graph_id}.k{index}", kernel) for index, kernel in enumerate(list(graph.kernels)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def _saved_bytes(graph: GraphRecord) -> int:
    return sum(saved.bytes for saved in graph.saved if not saved.is_input)


class _UnitRows:
    """Adds the rows of one unit to each table."""

    def __init__(self, facts: Facts, unit: Unit, unit_id: str, with_sources: bool, with_nodes: bool) -> None:
        self.facts, self.unit, self.id = facts, unit, unit_id
        self.with_sources, self.with_nodes = with_sources, with_nodes
        self.owner = {"function": unit.name, "function_id": unit_id}
        # Code that an edit has left alone, such as a region's, still names the function's earlier definition.
        homes = {(each.home.file, each.home.line) for each in unit.variants if each.home}
        self.place = functools.cache(lambda at: place(unit.origin if at and (at.file, at.line) in homes else at))
        self.rows: dict[str, list[Row]] = {table: [] for table in TABLES}
        self.kernel_seconds: dict[str, float] = defaultdict(float)  # by the kind of boundary that they ran within
        self.folding = Folding({path: kind for each in unit.variants for path, kind in each.modules.items()})
        self.fold = functools.cache(self.folding.fold)
        self.copies = self.count_copies()

    def add(self, table: str, origin: Origin | None, **columns: object) -> None:
        self.rows[table].append({**self.owner, **columns, **self.place(origin)})

    def add_finding(self, table: str, origin: Origin | None, inside: Origin | None = None, **columns: object) -> None:
        stack, caller = [self.place(inside)] if inside else [], origin
        while caller:
            stack.append(self.place(caller))
            caller = caller.caller
        self.add(table, origin, module=self.fold(origin.module) if origin else "", stack=stack, **columns)

    def add_all(self) -> None:
        unit, rows = self.unit, self.rows
        for graph_id, graph in _graphs(unit, self.id):
            self.add_graph(graph, graph_id)
        self.add_variants()
        self.add_findings()
        self.add_overheads()
        rows["modules"] = [self.owner | row for row in module_rows(rows, self.folding)]
        rows["verdicts"].append(self.owner | verdict(unit, rows["graphs"]))
        for version in (*unit.history.earlier, unit):
            self.add("versions", version.origin, **figures(version))
        own = {"id": self.id, "name": unit.name, "inlined": unit.is_inlined, "gain": gain(unit)}
        rows["functions"].append(own | figures(unit) | self.place(unit.origin))
        for table, added in rows.items():
            self.facts[table].extend(added)

    def count_copies(self) -> dict[GraphRecord, int]:
        """How many times over a call holds what each graph saves for backward.

        A call runs one of the variants of a piece of code, so only the largest counts. Layers that share it each do.
        """
        layers = Counter(map(self.fold, {region.module for region in self.unit.regions if region.module}))
        alternatives: dict[object, list[GraphRecord]] = defaultdict(list)
        for variant in self.unit.variants:
            if variant.graph:
                alternatives[variant.family, self.fold(variant.graph.region)].append(variant.graph)
        largest = (max(graphs, key=_saved_bytes) for graphs in alternatives.values())
        return {graph: layers.get(self.fold(graph.region), 1) for graph in largest}

    def add_graph(self, graph: GraphRecord, graph_id: str) -> None:
        nodes = {(stage, node.name): node for stage, listing in graph.listings.items() for node in listing.nodes}
        kernels = [
            self.kernel_row(kernel, kernel_id, graph_id, nodes) for kernel_id, kernel in _kernels(graph, graph_id)
        ]
        self.rows["kernels"].extend(kernels)
        for row in kernels:
            self.kernel_seconds[graph.boundary_of(row["phase"])] += row["seconds"]
        phases, listings = dict(graph.phases), dict(graph.listings) if self.with_nodes else {}
        texts = {stage: listing.text for stage, listing in listings.items()}
        texts["wrapper"] = graph.wrapper if self.with_sources else ""
        self.add(
            "graphs",
            graph.origin,
            id=graph_id,
            name=graph.name,
            ops=graph.ops,
            backend=graph.backend,
            calls=sum(variant.hits for variant in self.unit.variants if variant.graph is graph),
            seconds=sum(row["seconds"] for row in kernels),
            compile_seconds=sum(phases.values()),
            phases=phases,
            saved_bytes=_saved_bytes(graph),
            eager_saved_bytes=graph.eager_saved_bytes,
            sizes=graph.sizes,
            copies=self.copies.get(graph, 0),
            reused=graph.is_reused,
            notes=list(graph.notes),
            listings={stage: text for stage, text in texts.items() if text},
        )
        for reason in graph.fallbacks:
            self.add_finding("fallbacks", graph.origin, kind="unsupported", reason=screened(reason), culprit="")
        backward = graph.listings["backward"].nodes if "backward" in graph.listings else ()
        purposes = {node.name: (node.origin and node.origin.variable) or node.forward_node for node in backward}
        for saved in graph.saved:
            self.add(
                "saved",
                saved.origin,
                graph=graph_id,
                name=saved.name,
                node=saved.node,
                type=saved.type,
                bytes=saved.bytes,
                consumers=list(saved.consumers),
                needed_for=list(dict.fromkeys(purposes.get(name) or name for name in saved.consumers)),
                is_input=saved.is_input,
                module=self.fold(saved.origin.module) if saved.origin else "",
            )
        kernel_of = {(row["phase"], node): row["id"] for row in kernels for node in row["nodes"]}
        for stage, listing in listings.items():
            for node in listing.nodes:
                self.add(
                    "nodes",
                    node.origin,
                    graph=graph_id,
                    stage=stage,
                    name=node.name,
                    op=node.op,
                    inputs=list(node.inputs),
                    type=node.type,
                    variable=node.origin.variable if node.origin else "",
                    module=node.origin.module if node.origin else "",
                    role=node.role,
                    forward_node=node.forward_node,
                    recomputed=node.recomputed,
                    kernel=kernel_of.get((stage, node.name), ""),
                )

    def kernel_row(
        self, kernel: KernelRecord, kernel_id: str, graph_id: str, nodes: dict[tuple[str, str], NodeRecord]
    ) -> Row:
        calls, seconds = kernel.clock()
        places = sorted({(origin.file, origin.line) for origin in kernel.origins})
        make_source = next(iter(kernel.listings.values()), None)
        return {
            **self.owner,
            "id": kernel_id,
            "graph": graph_id,
            "name": kernel.name,
            "kind": kernel.kind,
            "phase": kernel.phase,
            "module": self.fold(
                module_of([node for name in kernel.nodes if (node := nodes.get((kernel.phase, name)))])
            ),
            "calls": calls,
            "seconds": seconds,
            "share": 0.0,  # known once all of the unit's time is
            "bytes": kernel.bytes_moved,
            "flops": kernel.flops,
            "gb_per_second": _ratio(kernel.bytes_moved * calls / 1e9, seconds),
            "gflop_per_second": _ratio(kernel.flops * calls / 1e9, seconds),
            "lines": sorted({line for _, line in places}),
            "places": [{"file": file, "line": line} for file, line in places],
            "where": self.place(Origin(*places[0]))["where"] if places else "",
            "nodes": list(kernel.nodes),
            "boundary": kernel.boundary,
            "languages": list(kernel.listings),
            "source": make_source() if make_source and self.with_sources else "",
        }

    def add_variants(self) -> None:
        graph_ids = {graph: graph_id for graph_id, graph in _graphs(self.unit, self.id)}
        for index, variant in enumerate(list(self.unit.variants)):
            variant_id = f"{self.id}.v{index}"
            self.add(
                "variants",
                variant.origin,
                id=variant_id,
                graph=graph_ids.get(variant.graph, "") if variant.graph else "",
                hits=variant.hits,
                guards=len(variant.guards),
                source=variant.source if self.with_sources else "",
            )
            for guard in {guard.text: guard for guard in variant.guards}.values():
                self.add(
                    "guards",
                    guard.origin,
                    name=guard.name,
                    text=guard.text,
                    routine=guard.is_routine,
                    variant=variant_id,
                    hits=variant.hits,
                )

    def add_findings(self) -> None:
        for record in self.unit.breaks:
            self.add_finding(
                "boundaries" if record.is_boundary else "breaks",
                record.origin,
                record.inside,
                kind=record.kind,
                reason=record.reason,
                hint=record.hint,
                count=record.count,
                seconds=record.seconds,
            )
        graphs = {row["name"]: row for row in self.rows["graphs"]}
        for recompile in self.unit.recompiles:
            made = recompile.rests_on[0].graph if recompile.rests_on else None
            graph = graphs.get(made.name) if made else None
            self.add_finding(
                "recompiles",
                recompile.origin,
                cause=recompile.cause,
                call=recompile.call,
                changes=[asdict(change) for change in recompile.changes],
                outcome=recompile.outcome,
                caller=self.place(recompile.caller)["where"],
                graph=graph["id"] if graph else "",
                seconds=graph["compile_seconds"] if graph else recompile.seconds,  # with its backward, made later
            )
        for fallback in self.unit.fallbacks:
            self.add_finding(
                "fallbacks", fallback.origin, kind=fallback.kind, reason=fallback.reason, culprit=fallback.culprit
            )
        for region in self.unit.regions:
            self.add("regions", region.origin, name=region.name, reused=region.reused, reason=region.reason)

    def add_overheads(self) -> None:
        """Account for the time outside kernels, and give every part its share."""

        def total(rows: list[Row]) -> float:
            return sum(row["seconds"] for row in rows)

        kernels, breaks = self.rows["kernels"], list(self.unit.breaks)
        within = self.kernel_seconds
        at_boundaries: dict[str, float] = defaultdict(float)
        for record in breaks:
            at_boundaries[record.kind] += record.seconds if record.is_boundary else 0.0
        parts = {
            "Python at breaks": sum(record.seconds for record in breaks if not record.is_boundary),
            # A backward's kernels may also have run after the call had returned.
            "eager work at boundaries": sum(max(seconds - within[kind], 0) for kind, seconds in at_boundaries.items()),
            "guards and calls": self.unit.seconds - within[""] - sum(record.seconds for record in breaks),
        }
        self.rows["overheads"] = [
            {**self.owner, "name": name, "seconds": seconds} for name, seconds in parts.items() if seconds > 0
        ]
        whole = total(kernels) + total(self.rows["overheads"])
        for row in kernels + self.rows["overheads"]:
            row["share"] = _ratio(row["seconds"], whole)
