"""Compiles a captured graph as `autograd/pipeline.py` does, but looks on disk before each of the slow steps."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import fx

from jitnb.autograd import Compilers, compile_with_autograd
from jitnb.autograd.joint import fake_mode_of
from jitnb.autograd.pipeline import (
    Assembled,
    Partitioned,
    assemble,
    compile_checked,
    decompositions_for,
    list_captured,
    trace_and_partition,
)
from jitnb.backends import registry
from jitnb.caching.keys import Description, Outline, circumstances, hash_of, knowledge_of
from jitnb.caching.packing import Packer, Unpackable
from jitnb.caching.unpacking import Unpacker
from jitnb.disk import DiskCache
from jitnb.graphs.contracts import AtenCompiler, AtenGraph, CapturedGraph, CompiledGraph
from jitnb.graphs.notes import value_of
from jitnb.journal.graphs import GraphRecord, Listing
from jitnb.loops.target import MissingCode
from jitnb.options import Options, cache_directory, caches_graphs, is_strict
from jitnb.torch_private import FakeTensorMode, outside_modes

_LINE_REMARK = re.compile(r"^(    (\w+): .*  # line )\d+(?=(, recomputed)?$)", re.MULTILINE)


def is_cacheable(backend: object) -> bool:
    return caches_graphs() and backend in ("auto", "cpu")


def compile_cached(captured: CapturedGraph, compilers: Compilers, options: Options, record: GraphRecord) -> Assembled:
    entries = None
    with record.timing("cache"), _at_worst_a_miss():
        entries = _Entries(captured, options, record)
    if entries is None:
        return compile_with_autograd(captured, compilers, options, record)
    with record.timing("autograd"):
        list_captured(captured, record)  # it is not stored, since it shows the lists that tensors are made from
        found = entries.partitioned(captured, compilers)
        return assemble(found, captured, compilers, record, entries.compiled)


class _Place(NamedTuple):
    """Where a graph's entries are, and all that it takes to read them."""

    key: str
    description: Description
    mode: FakeTensorMode


# Of the graphs in this process that have sizes which vary. A key has the examples of those, so a graph that is captured
# again, because one of Python's values has changed, would not find the entries that serve it.
_VARYING: weakref.WeakKeyDictionary[GraphRecord, _Place] = weakref.WeakKeyDictionary()


class _Entries:
    """Those of one captured graph."""

    def __init__(self, captured: CapturedGraph, options: Options, record: GraphRecord) -> None:
        self._options, self._record = options, record
        self._disk = DiskCache(cache_directory() / "graphs")
        self._mode = fake_mode_of([*captured.inputs, *map(value_of, captured.module.graph.nodes)])
        self._description = Description(captured, dataclasses.replace(options, observer=None), self._mode.shape_env)
        self._key = self._description.key()
        # Those that are part of an entry. Any other graph, such as a second derivative's, is described in full.
        self._graph_names: dict[fx.GraphModule, str] = {}

    def partitioned(self, captured: CapturedGraph, compilers: Compilers) -> Partitioned:
        with self._record.timing("cache"), _at_worst_a_miss():
            if self._description.is_complete and (found := self._find_partitioned(compilers)):
                return found
        environment = self._mode.shape_env
        known = len(environment.guards) if environment else 0
        symbols = len(environment.var_to_range) if environment else 0
        found = trace_and_partition(captured, compilers, self._options)
        guards = [guard.expr for guard in environment.guards[known:]] if environment else []
        bare = dataclasses.replace(found, joint=dataclasses.replace(found.joint, decompositions={}))
        with self._record.timing("cache"), _at_worst_a_miss():
            if self._description.is_complete and symbols == (len(environment.var_to_range) if environment else 0):
                content = guards, knowledge_of(environment), bare
                self._name_graphs(found, self._write(self._key, self._description, content))
        return found

    def _find_partitioned(self, compilers: Compilers) -> Partitioned | None:
        place, forerunner = _Place(self._key, self._description, self._mode), self._record.forerunner()
        found = self._read_partitioned(place, compilers)
        if not (self._mode.shape_env and self._mode.shape_env.var_to_range):
            return found
        earlier = _VARYING.get(forerunner) if forerunner and forerunner.ops == self._record.ops else None
        if not found and earlier and self._adopts(earlier) and (found := self._read_partitioned(earlier, compilers)):
            place, self._description = earlier, earlier.description
        _VARYING[self._record] = place
        return found

    def _adopts(self, place: _Place) -> bool:
        """Whether that is this graph, for sizes that include the present ones. If so, its guards become ours."""
        ours, theirs = self._mode.shape_env, place.mode.shape_env
        if Outline(place.description).key() != Outline(self._description).key():
            return False
        guards = [guard.expr for guard in theirs.guards]
        if not all(guard.xreplace(ours.backed_var_to_val) == True for guard in guards):  # noqa: E712 (sympy's)
            return False
        return all(map(ours.evaluate_expr, guards)) and knowledge_of(ours) == knowledge_of(theirs)

    def _read_partitioned(self, place: _Place, compilers: Compilers) -> Partitioned | None:
        if (entry := self._read(*place)) is None:
            return None
        (guards, knowledge, found), name = entry
        environment = place.mode.shape_env
        # The code is right only for the sizes that tracing assumed, and capture is about to write those down as guards.
        if not all(environment.evaluate_expr(guard) for guard in guards) or knowledge != knowledge_of(environment):
            return None
        found.joint.decompositions = decompositions_for(compilers, self._options)
        found.listings.update({stage: _with_present_lines(listing) for stage, listing in found.listings.items()})
        self._name_graphs(found, name)
        return found

    def _name_graphs(self, found: Partitioned, name: str) -> None:
        """By what was found, and not by the key: two processes that write at once might partition differently."""
        modules = [found.parts.forward, *(backward.graph for backward in found.parts.backwards)]
        self._graph_names = {module: f"{name} {index}" for index, module in enumerate(modules)}

    def compiled(self, compiler: AtenCompiler, graph: AtenGraph) -> CompiledGraph:
        record, description, key = self._record, self._description, ""
        with record.timing("cache"), _at_worst_a_miss():
            if (name := self._graph_names.get(graph.module)) is None:
                description = description.with_traced(graph.module, self._mode.shape_env)
                name = description.key()
            key = hash_of(name, graph.phase, repr(graph.contract), circumstances())
            if entry := self._read(key, description, None):
                compiled = registry.restore(entry[0], graph, self._options, record)
                if (note := f"the {graph.phase} code came from the disk cache") not in record.notes:
                    record.notes.append(note)
                return compiled
        fallbacks = len(record.fallbacks)
        compiled = compile_checked(compiler, graph)
        if key and compiled.snapshot and len(record.fallbacks) == fallbacks:
            with record.timing("cache"), _at_worst_a_miss():
                self._write(key, description, compiled.snapshot)
        return dataclasses.replace(compiled, snapshot=None)

    def _write(self, key: str, description: Description, content: object) -> str:
        """Gives a name for the entry's content."""
        packer = description.continued(Packer())
        with outside_modes():
            root = packer.pack(content)
        rows = packer.rows[len(description.rows) :]
        text = json.dumps([root, rows], check_circular=False, separators=(",", ":"))
        self._disk.write(key, payload := zlib.compress(text.encode(), 1))
        return hash_of(key, payload.hex())

    def _read(self, key: str, description: Description, mode: FakeTensorMode | None) -> tuple[Any, str] | None:
        if (payload := self._disk.read(key)) is None:
            return None
        root, rows = json.loads(zlib.decompress(payload))
        return Unpacker(description.objects, rows, mode).unpack(root), hash_of(key, payload.hex())


def _with_present_lines(listing: Listing) -> Listing:
    """Its records have this process's origins, but its text has the line numbers of the one that wrote it."""
    lines = {node.name: node.origin.line for node in listing.nodes if node.origin}
    return Listing(listing.nodes, _LINE_REMARK.sub(lambda found: f"{found[1]}{lines.get(found[2], '?')}", listing.text))


@contextmanager
def _at_worst_a_miss() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_strict() and not isinstance(error, Unpackable | MissingCode | RecursionError):
            raise
        logging.getLogger("jitnb.caching").debug("the disk cache is not used: %r", error)
