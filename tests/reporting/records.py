"""A journal written out by hand, for the ten-line model and a training step. It needs no compiler."""

import linecache

from jitnb.journal.comparison import Comparison, Trial
from jitnb.journal.graphs import GraphRecord, Listing, NodeRecord, SavedTensor
from jitnb.journal.kernels import KernelRecord
from jitnb.journal.origin import Origin
from jitnb.journal.units import (
    BreakRecord,
    Change,
    FallbackRecord,
    GuardRecord,
    RecompileRecord,
    RegionRecord,
    Unit,
    VariantRecord,
)
from tests.ten_line_model import TEN_LINE_MODEL

SOURCES = {
    "In[3]": TEN_LINE_MODEL,
    "In[5]": """\
%%compile --check --bench
def step(x, w, tag):
    h = x @ w
    y = h.tanh()
    loss = (y * y).mean()
    loss.backward()
    return loss * len(tag)  # <b>bold</b> & "quoted"
""",
}
MODULES = {3: "layers.0.attn", 4: "layers.1.act"}  # of the training step's lines
CLASSES = {"layers": "ModuleList", "layers.0": "Block", "layers.1": "Block", "layers.0.attn": "Linear"}


def kernel(name, kind, phase, origins, nodes, calls, seconds, **rest):
    if kind == "generated":
        listings = {"loops": lambda: f"for i in range(n):\n    out[i] = {name}(x[i])", "assembly": lambda: "ret"}
    else:
        listings = {"python": lambda: f"aten.{name}(x, w)"}
    return KernelRecord(name, kind, phase, tuple(origins), tuple(nodes), lambda: (calls, seconds), listings, **rest)


def listing(*nodes):
    return Listing(nodes, "\n".join(f"{node.name} = {node.op}({', '.join(node.inputs)})" for node in nodes))


def graph(name, ops, origin, seconds, kernels, **listings):
    phases = {"capture": seconds * 0.2, "autograd": seconds * 0.3, "fusion": seconds * 0.1, "codegen": seconds * 0.4}
    return GraphRecord(name, ops, origin, "cpu", phases, listings, kernels=kernels)


def register_sources():
    for name, text in SOURCES.items():
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)


def ten_line_model():
    register_sources()

    def at(line, variable=""):
        return Origin("In[3]", line, "forward", variable)

    kind = "float32[4, 8]"
    first = graph(
        "Net.forward:7",
        2,
        at(7),
        0.2,
        [
            kernel("addmm", "library", "inference", [at(7)], ["addmm"], 3, 3e-5, flops=512, bytes_moved=544),
            kernel("sigmoid", "generated", "inference", [at(7)], ["h"], 3, 6e-6, bytes_moved=256, boundary="a break"),
        ],
        inference=listing(
            NodeRecord("x", "input", (), kind, role="input x"),
            NodeRecord("weight", "input", (), "float32[8, 8]", role="parameter self.a.weight"),
            NodeRecord("addmm", "aten.addmm", ("x", "weight"), kind, at(7)),
            NodeRecord("h", "aten.sigmoid", ("addmm",), kind, at(7, "h")),
            NodeRecord("output", "output", ("h",), ""),
        ),
    )
    tails = [
        graph(
            "Net.forward:10",
            2,
            at(10),
            0.1,
            [kernel("mul_tanh", "generated", "inference", [at(10), at(11)], ["mul", "tanh"], calls, 2e-6 * calls)],
            inference=listing(
                NodeRecord("h", "input", (), kind, role="input h"),
                NodeRecord("mul", "aten.mul", ("h",), kind, at(10, "h")),
                NodeRecord("tanh", "aten.tanh", ("mul",), kind, at(11)),
                NodeRecord("output", "output", ("tanh",), ""),
            ),
        )
        for calls in (1, 2)
    ]
    routine = GuardRecord("print", "print is unchanged", at(8), is_routine=True)
    return Unit(
        "Net.forward",
        at(6),
        calls=3,
        seconds=2e-4,
        graphs=[first, *tails],
        variants=[
            VariantRecord(at(6), [GuardRecord("x", "x is float32, shape (4, 8)", at(7)), routine], first, "...", 3),
            VariantRecord(at(10), [GuardRecord("k", "k is 1", at(10))], tails[0], "...", 1),
            VariantRecord(at(10), [GuardRecord("k", "k is an int", at(10))], tails[1], "...", 2),
        ],
        breaks=[
            BreakRecord("print", at(8), "printing runs in Python", "Move it out of forward.", False, 3, 9e-5),
            BreakRecord("branch", at(9), "the branch needs a tensor's value", "Try torch.where.", False, 3, 1e-5),
        ],
        recompiles=[
            RecompileRecord(
                "input",
                2,
                [Change("k", "1", "2")],
                "k is now an input, so other values reuse this.",
                at(10),
                Origin("In[4]", 2),
                0.1,
            )
        ],
    )


def training_step():
    register_sources()

    def at(line, variable=""):
        return Origin("In[5]", line, "step", variable, MODULES.get(line, ""))

    kind, nbytes = "float32[256, 256]", 262144
    moved = {"bytes_moved": 3 * nbytes}
    record = graph(
        "step:3",
        4,
        at(3),
        0.6,
        [
            kernel("mm", "library", "forward", [at(3)], ["h"], 500, 0.2, flops=2 * 256**3, **moved),
            kernel(
                "tanh_mul_mean",
                "generated",
                "forward",
                [at(4), at(5)],
                ["y", "loss"],
                500,
                0.03,
                flops=1 << 18,
                **moved,
            ),
            kernel("tanh_backward", "generated", "backward", [at(4), at(5)], ["y_again", "grad_h"], 500, 0.04, **moved),
            kernel("mm", "library", "backward", [at(3)], ["grad_w"], 500, 0.21, flops=2 * 256**3, **moved),
        ],
        forward=listing(
            NodeRecord("x", "input", (), kind, role="input x"),
            NodeRecord("w", "input", (), kind, role="input w"),
            NodeRecord("h", "aten.mm", ("x", "w"), kind, at(3, "h")),
            NodeRecord("y", "aten.tanh", ("h",), kind, at(4, "y")),
            NodeRecord("loss", "aten.mean", ("y",), "float32[]", at(5, "loss")),
            NodeRecord("output", "output", ("loss", "x", "h"), ""),
        ),
        backward=listing(
            NodeRecord("x", "input", (), kind, role="saved x"),
            NodeRecord("h", "input", (), kind, role="saved h"),
            NodeRecord("grad_loss", "input", (), "float32[]", role="gradient of loss"),
            NodeRecord("y_again", "aten.tanh", ("h",), kind, at(4, "y"), forward_node="y", recomputed=True),
            NodeRecord("grad_h", "aten.tanh_backward", ("grad_loss", "y_again"), kind, at(4), forward_node="y"),
            NodeRecord("grad_w", "aten.mm", ("x", "grad_h"), kind, at(3), forward_node="h"),
            NodeRecord("output", "output", ("grad_w",), "", role="gradient of w"),
        ),
    )
    record.saved = [
        SavedTensor("x", "x", kind, nbytes, None, ("grad_w",), is_input=True),
        SavedTensor("h", "h", kind, nbytes, at(3, "h"), ("y_again",)),
    ]
    record.eager_saved_bytes = 2 * nbytes
    record.comparison = Comparison(True, 2.4e-7, 1.9e-3, 1e-3)
    return Unit(
        "step",
        at(2),
        calls=500,
        seconds=0.52,
        graphs=[record],
        trial=Trial([1.9e-3] * 3, [1e-3] * 3),
        variants=[
            VariantRecord(at(2), [GuardRecord("tag", "tag is '<script>'", at(7))], record, "...", 500, modules=CLASSES)
        ],
        breaks=[BreakRecord("backward", at(6), "backward() runs in PyTorch's engine", "", True, 500, 0.27)],
        recompiles=[RecompileRecord("edit", 101, [Change("step", "h.relu()", "h.tanh()")], "", at(4), None, 0.6)],
        fallbacks=[FallbackRecord("budget", "8 variants were compiled, so new cases run eagerly", at(7), "tag")],
        regions=[RegionRecord("Block", True, "same structure as blocks.0", at(3))],
    )
