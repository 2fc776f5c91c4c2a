"""Every kernel of every workload, forward and backward, is compiled for real GPUs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitnb
from benchmarks.workloads import WORKLOADS
from jitnb.autograd import Compilers
from jitnb.backends.triton import TritonTarget
from jitnb.backends.triton.offline import compile_offline, requests_for
from jitnb.graphs.contracts import CompiledGraph
from jitnb.loops.ir import Kernel
from jitnb.loops.lower import lower
from jitnb.options import Options

pytest.importorskip("triton")


@pytest.fixture
def small_models(monkeypatch):
    """The pretrained models' architectures with one layer and random weights: the same kernels, and no download."""
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=1, vocab_size=20000)
    gpt2 = transformers.GPT2Config(n_embd=64, n_head=4, n_layer=1)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda _: transformers.BertModel(bert))
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda _: transformers.GPT2LMHeadModel(gpt2)
    )


def requests_of(name):
    """Graphs are lowered for Triton, but run through ATen: the interpreter would take long at these sizes."""
    requests, graphs = [], []

    def collect(graph):
        program = lower(graph, TritonTarget(Options()))
        kernels = [step for step in program.steps if isinstance(step, Kernel)]
        requests.extend(request for kernel in kernels for request in requests_for(kernel, program.symbols.hints))
        graphs.append(graph)
        return CompiledGraph(graph.module)

    torch.manual_seed(0)
    work = WORKLOADS[name][1]()
    compiled = jitnb.compile(
        work.fn, backend=Compilers(collect, collect, collect, keep_input_writes=True), fullgraph=True
    )
    with torch.set_grad_enabled(bool(work.trainable)):
        result = compiled(*work.args)
        if work.trainable:
            torch.autograd.grad(result, work.trainable)
    assert requests and len(graphs) == 1 + bool(work.trainable), name
    return requests


def is_contiguous_pointwise(request):
    """Whether it has only the block `x`, with a length that is a multiple of 16, and loads floats at `x`."""
    length = re.search(r"x_mask = x < (\d+)\n", request.text)
    loaded = re.findall(r"tl\.load\((\w+) \+ x, x_mask\)", request.text)
    is_flat = [name for name, _ in request.constants] == ["X_BLOCK"] and length and int(length[1]) % 16 == 0
    return is_flat and any(dict(request.types)[pointer] == "*fp32" for pointer in loaded)


def test_every_kernel_compiles_to_a_cubin(small_models):
    names = [name for name, (group, _) in WORKLOADS.items() if not group.startswith("other")]
    requests = list(dict.fromkeys(request for name in names for request in requests_of(name)))
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda capability: compile_offline([(r, capability) for r in requests]), (80, 90))
    assert len(names) == 17 and sum(map(bool, map(is_contiguous_pointwise, requests))) >= 17
    for capability, binaries in zip((80, 90), results):
        for request, binary in zip(requests, binaries, strict=True):
            assert binary.cubin.startswith(b"\x7fELF") and f".target sm_{capability}" in binary.ptx
            if is_contiguous_pointwise(request):
                assert re.search(r"ld\.global\S*\.v4\.b32", binary.ptx), request.text
