"""Writes an ATen graph as a Python script that runs it, with a JSON description of its inputs."""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx

from jitnb import saving
from jitnb.autograd import nodes
from jitnb.autograd.writes import OnCopies
from jitnb.graphs.listing import type_text
from jitnb.graphs.notes import notes
from jitnb.graphs.operators import Draw
from jitnb.torch_private import OpOverload

FORMAT = 1

_SCRIPT = '''\
"""An ATen graph written by jitnb. Its inputs are described in the .json file beside it."""

{imports}

aten = torch.ops.aten


{graph}


def make_inputs():
    """The values in the .pt file if there is one. Otherwise floats are uniform, and the rest are zeros."""
    if Path(__file__).with_suffix(".pt").exists():
        return torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    described = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8-sig"))
    if described["format"] != {format}:
        raise ValueError(f"this script reads inputs of format {format}, not {{described['format']!r}}")
    return [item["value"] if "value" in item else make_tensor(item) for item in described["inputs"]]


def make_tensor(item):
    dtype, shape, strides = getattr(torch, item["dtype"]), item["shape"], item["strides"]
    length = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    fill = torch.rand if dtype.is_floating_point or dtype.is_complex else torch.zeros
    return fill(length, dtype=dtype, device=item["device"]).as_strided(shape, strides)


def replay(compile=None):
    """Run the graph, through `compile` (such as `jitnb.compile`) if that is given."""
    torch.manual_seed(0)
    inputs = make_inputs()
    torch.manual_seed(0)
    return (compile(graph) if compile else graph)(*inputs)


if __name__ == "__main__":
    {main}
'''

_SHOW_RESULTS = 'print([getattr(result, "shape", result) for result in replay()])'


def new_path(name: str, phase: str, suffix: str) -> Path:
    """A file in the debugging folder that does not exist yet. No earlier run's files are overwritten."""
    folder = Path(os.environ.get("JITNB_DEBUG_DIR") or "jitnb_debug").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:80] or "graph"
    return next(path for n in itertools.count() if not (path := folder / f"{stem}_{phase}_{n}{suffix}").exists())


def write_script(path: Path, graph: fx.Graph, main: str = _SHOW_RESULTS) -> Path:
    printer = _ScriptPrinter(graph)
    function = printer.function()
    imports = "\n".join(sorted(printer.imports, key=lambda line: (line.startswith("from"), line)))
    saving.write_text(path, _SCRIPT.format(imports=imports, graph=function, format=FORMAT, main=main))
    inputs = ",\n".join(f"  {json.dumps(_describe(node))}" for node in nodes.placeholders(graph))
    saving.write_text(path.with_suffix(".json"), f'{{"format": {FORMAT}, "inputs": [\n{inputs}\n]}}\n')
    return path


def _describe(node: fx.Node) -> dict[str, Any]:
    fake = nodes.value(node)
    entry = {"name": node.name, "role": str(notes(node).role or "")}
    if not isinstance(fake, torch.Tensor):
        return entry | {"value": nodes.hint(fake)}
    return entry | {
        "dtype": str(fake.dtype).removeprefix("torch."),
        "shape": [nodes.hint(size) for size in fake.shape],
        "strides": [nodes.hint(stride) for stride in fake.stride()],
        "device": str(fake.device),
    }


class _ScriptPrinter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.imports = {"import json", "import torch", "from pathlib import Path"}

    def name(self, node: fx.Node) -> str:
        hides_a_global = node.name.rstrip("_") in ("aten", "torch", "operator", "math", "jitnb", "float", "complex")
        return node.name + "_" * hides_a_global

    def function(self) -> str:
        lines = [f"def graph({', '.join(map(self.name, nodes.placeholders(self.graph)))}):"]
        for node in self.graph.nodes:
            if node.op == "output":
                lines.append(f"    return {self.text(node.args[0])}")
            elif node.op != "placeholder":
                lines.append(f"    {self.name(node)} = {self.call(node)}  # {type_text(nodes.value(node))}")
        return "\n".join(lines)

    def call(self, node: fx.Node) -> str:
        target, args = node.target, [self.text(arg) for arg in node.args]
        if isinstance(target, Draw):
            size, stride, dtype, device, *rest = args
            target, args = target.op, [f"torch.empty_strided({size}, {stride}, dtype={dtype}, device={device})", *rest]
        if target.__name__ == "getitem":
            return f"{args[0]}[{args[1]}]"
        args += [f"{name}={self.text(item)}" for name, item in node.kwargs.items()]
        return f"{self.callee(target)}({', '.join(args)})"

    def callee(self, target: Any) -> str:
        if isinstance(target, OpOverload):
            if target.namespace == "jitnb":
                self.imports.add("import jitnb.api")  # which defines our own operators
            return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
        if isinstance(target, OnCopies):
            self.imports.add(f"import {OnCopies.__module__}")
            return f"{OnCopies.__module__}.OnCopies({self.callee(target.op)})"
        module = target.__module__.removeprefix("_")  # `operator.add` says that it is from `_operator`
        self.imports.add(f"import {module}")
        return f"{module}.{target.__name__}"

    def text(self, item: object) -> str:
        if isinstance(item, fx.Node):
            return self.name(item)
        if isinstance(item, list):
            return f"[{', '.join(map(self.text, item))}]"
        if isinstance(item, tuple):
            return f"({', '.join(map(self.text, item))}{',' * (len(item) == 1)})"
        if isinstance(item, torch.device):
            return repr(str(item))
        if isinstance(item, (float, complex)) and ("inf" in repr(item) or "nan" in repr(item)):
            return f"{type(item).__name__}({repr(item)!r})"
        return repr(item)
