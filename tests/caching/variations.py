"""Small programs with many things to vary, and the check that the disk cache changes nothing about any of them.

A *case* has one value for each of `CHOICES`. Two cases that differ in one value and share a key give a stale hit.
"""

import contextlib
import linecache
import os
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitnb
from jitnb.api import JOURNAL
from tests.comparing import assert_same

# Each is the body of `f(x, w, s)`, where `x` is (rows, 4), `w` is (4, 4) and `s` is a float.
PROGRAMS = {
    "layers": "h = ({function}(x @ w) * {number} + s)\nreturn F.dropout(h, 0.25).sum({dim}), h[1:]",
    "literals": "t = torch.tensor([{number}, 2.0, 3.0, 4.0])\nreturn {function}(x @ w)[:, [{dim}, 3]] / t[:2], t * s",
    "defaults": "return {function}(x @ w) + torch.ones(4) / 3 * {number}, torch.arange(4) / 3 + s",
    "writes": "with torch.no_grad():\n    x[1:].add_(s)\n"
    "y = x @ w\ny[{dim}].mul_({number})\nreturn {function}(y) + w[0]",
    "attention": "q = {function}(x @ w)[None, None]\nreturn F.scaled_dot_product_attention(q, q, q * {number}) * s",
    "text": "return torch.einsum('ij,jk->' + 'ik'[{dim}], x, {function}(w)) * {number} + s",
    "sizes": "y = {function}(x @ w).t().reshape(-1)\nreturn y[: len(y) // 3].mean() * {number}, x.var({dim}) * s",
    # Tracing the derivatives of this one and of "sizes" adds guards that capture alone would not.
    "guards": "return (x * w[0] * {number}).t().reshape(2, -1).cumprod({dim})[:, ::2].squeeze() * s, x.repeat(2, 1)",
    "masks": "y = {function}(x @ w)\nreturn y[torch.arange(len(x)) != {dim}].sum(0) * {number} * s",
    "function": "return Scaled.apply({function}(x @ w)).sum({dim}) * s",
    "operator": "return scaled({function}(x @ w)).sum({dim}) * s",
    "transform": "g = torch.func.grad(lambda row: {function}(row * {number}).sum())\n"
    "return torch.func.vmap(g, {dim})(x.detach()) * w.sum() * s",
    "checkpoint": "return checkpoint(lambda y: {function}(y @ w) * {number}, x, use_reentrant=False).sum({dim}) * s",
    "images": "image = (x[:, None, :, None] * w[:2, None]).expand(8, -1, -1, -1, -1).flatten(0, 1)\n"
    "image = {function}(image).contiguous(memory_format=torch.channels_last)\n"
    "y = F.conv2d(image, w.reshape(2, 2, 2, 2).contiguous() * {number})\n"
    "return F.max_pool2d(y.relu(), 2).sum({dim}) * s, y",
    "ranking": "y = {function}(x @ w) * {number}\nreturn y.topk(2, {dim}).values * s, y.sort({dim}).values",
    "recurrent": "h = x.new_zeros(1, 1, 4)\n"
    "return torch.rnn_tanh(x[:, None] * {number}, h, [w, w], False, 1, 0.0, True, False, False)[{dim}] * s",
}
# What surrounds each program. Only the derivatives depend on `slope`.
_PRELUDE = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * {number}
    @staticmethod
    def backward(ctx, gradient):
        return gradient * {slope}

def define_operator():
    define = torch.library.custom_op("variations::scaled", mutates_args=(), schema="(Tensor x) -> Tensor")
    scaled = define(lambda x: x * 3)
    scaled.register_fake(torch.empty_like)
    scaled.register_autograd(lambda ctx, gradient: gradient * {slope})
    return scaled
"""

CHOICES = {
    "program": list(PROGRAMS),
    "function": ["torch.sin", "torch.tanh", "F.gelu", "F.relu"],
    "number": ["2.0", "2", "2.0000002", "-1.0", "1", "True", "0.0", "-0.0"],
    "dim": [0, 1],
    "slope": [3.0, 5.0],
    "lines_above": [0, 3],
    "rows": [4, 6, 2],
    "layout": ["dense", "transposed", "offset", "shared"],
    "dtype": ["float32", "float64"],
    "trains": ["w", "xw", ""],
    "s": [0.5, 1.5],
    "mode": ["grad", "no_grad", "inference"],
    "backward": ["once", "never", "second order"],
    "autocast": ["", "", "bfloat16", "float16"],
    "default_dtype": ["float32", "float64"],
    "attention": ["FLASH_ATTENTION", "MATH"],
    "deterministic": [False, True],
    "onednn": [True, False],
    "nnpack": [True, False],
    "threads": [1, 2],
    "patch": ["", "sigmoid", "abs"],  # what stands for `torch.relu`, which `F.relu` calls
    "dynamic": [None, True],
    "partitioner": ["min_cut", "save_all"],
    "memory_budget": [1.0, 0.0],
    "rng": ["eager", "philox"],
}
PLAIN = {name: values[0] for name, values in CHOICES.items()}


def random_case(random):
    return {
        name: values[0] if name != "program" and random.random() < 0.5 else random.choice(values)
        for name, values in CHOICES.items()
    }


def neighbour(case, random):
    name = random.choice([name for name in CHOICES if name != "program"])
    return case | {name: random.choice([value for value in CHOICES[name] if value != case[name]])}


def check(case):
    """Raises unless the cache, as it stands, gives eager's results, and the bits and the report of a fresh compile.

    Returns the notes of the graphs.
    """
    with mock.patch.dict(os.environ, JITNB_GRAPH_CACHE="0"):
        fresh, fresh_report = _run(case, _compiled), _report()
    with mock.patch.dict(os.environ, JITNB_GRAPH_CACHE="1"):
        cached, report = _run(case, _compiled), _report()
    notes = [note for unit in JOURNAL.units for graph in unit.graphs for note in graph.notes]
    assert_same(cached, fresh, numbers=_same_bits)
    assert_same(report, fresh_report, "report")
    if case["rng"] == "eager" or case["program"] != "layers":
        assert_same(cached, _run(case, lambda function, case: function), numbers=_rounding(case))
    return notes


def _same_bits(got, want, path):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride()), path
    assert torch.equal(*(x.flatten().clone().view(torch.uint8) for x in (got, want))), f"{path}: {got} and {want}"


def _rounding(case):
    tolerance = 0.2 if case["autocast"] else 1e-3

    def compare(got, want, path):
        scale = float(want.nan_to_num(0, 0, 0).abs().max()) + 1
        torch.testing.assert_close(
            got, want, rtol=0, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )

    return compare


def _compiled(function, case):
    jitnb.reset()
    return jitnb.compile(function, **{name: case[name] for name in ("dynamic", "partitioner", "memory_budget", "rng")})


def _define(case):
    body = "".join(f"    {line}\n" for line in PROGRAMS[case["program"]].splitlines())
    source = "\n" * case["lines_above"] + f"{_PRELUDE}\ndef f(x, w, s):\n{body}".format(**case)
    file = f"<case {case['lines_above']}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    names = {"torch": torch, "F": F, "checkpoint": torch.utils.checkpoint.checkpoint, "__name__": "case"}
    exec(compile(source, file, "exec"), names)
    if case["program"] == "operator":
        names["scaled"] = names["define_operator"]()
    return names["f"]


@contextlib.contextmanager
def _settings(case):
    with contextlib.ExitStack() as stack:
        for read, write, value in [
            (torch.get_default_dtype, torch.set_default_dtype, getattr(torch, case["default_dtype"])),
            (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, case["deterministic"]),
            (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, case["onednn"]),
            (torch.get_num_threads, torch.set_num_threads, case["threads"]),
        ]:
            if read() != value:
                stack.callback(write, read())
                write(value)
        stack.enter_context(torch.backends.nnpack.flags(case["nnpack"]))
        if case["patch"]:
            stack.enter_context(mock.patch.object(torch, "relu", getattr(torch, case["patch"])))
        stack.enter_context(sdpa_kernel([getattr(SDPBackend, case["attention"]), SDPBackend.MATH]))
        yield


def _inputs(case, rows):
    memory = torch.linspace(-1, 1.5, 64, dtype=getattr(torch, case["dtype"])).sin() + 0.1
    layout, w = case["layout"], memory[:16].view(4, 4)
    x = memory[(start := 4 * (layout in ("offset", "shared"))) : start + 4 * rows]
    x = x.view(4, rows).t() if layout == "transposed" else x.view(rows, 4)
    w = w if layout == "shared" else w.clone()
    return x.detach().requires_grad_("x" in case["trains"]), w.detach().requires_grad_("w" in case["trains"])


def _run(case, prepare):
    function, seen = prepare(_define(case), case), []
    mode = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}[case["mode"]]
    with _settings(case):
        for rows in [case["rows"], *([3, 2, 8] if case["dynamic"] else [])]:
            torch.manual_seed(0)
            x, w = _inputs(case, rows)
            try:
                with (
                    mode(),
                    torch.autocast("cpu", getattr(torch, case["autocast"] or "bfloat16"), bool(case["autocast"])),
                ):
                    results = function(x, w, case["s"])
                results = results if isinstance(results, tuple) else (results,)
                seen += [each.detach() for each in (*results, x)]
                seen += _gradients(case, results, [each for each in (x, w) if each.requires_grad])
            except RuntimeError as error:  # eager refuses some cases, and then the others must too
                seen.append(type(error).__name__)
    return seen


def _gradients(case, results, leaves):
    loss = sum(each.float().square().sum() for each in results)
    if not loss.requires_grad or case["backward"] == "never":
        return []
    found = torch.autograd.grad(loss, leaves, create_graph=case["backward"] == "second order", materialize_grads=True)
    if (penalty := sum(each.sum() for each in found)).requires_grad:
        found += torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return [each.detach() for each in found]


def _report():
    """All that is recorded, times aside."""
    variants = [variant for unit in JOURNAL.units for variant in unit.variants]
    graphs = [graph for unit in JOURNAL.units for graph in unit.graphs]
    return {
        "guards": [variant.source for variant in variants],
        "graphs": [(g.backend, g.wrapper, g.saved, g.eager_saved_bytes, g.sizes, g.fallbacks) for g in graphs],
        "listings": [{stage: (each.text, each.nodes) for stage, each in g.listings.items()} for g in graphs],
        "kernels": [_kernel(kernel) for graph in graphs for kernel in graph.kernels],
    }


def _kernel(kernel):
    texts = {language: make() if language in ("loops", "python") else "" for language, make in kernel.listings.items()}
    work = kernel.bytes_moved, kernel.flops, kernel.clock()[0]
    return kernel.name, kernel.kind, kernel.phase, kernel.origins, kernel.nodes, kernel.boundary, work, texts
