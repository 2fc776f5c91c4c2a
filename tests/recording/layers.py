"""Every layer and loss in PyTorch's module database, compiled: `python -m tests.recording.layers [NAME ...]`.

It prints each one that is not a single graph with eager's results and gradients.
"""

import argparse
import copy
import os
import warnings

import torch
from torch.utils import _pytree as pytree

import jitnb


def observe(call, module, args, kwargs):
    copied = lambda x: x.detach().clone().requires_grad_(x.requires_grad)
    args, kwargs = pytree.tree_map_only(torch.Tensor, copied, (args, kwargs))
    torch.manual_seed(0)
    results = [y for y in pytree.tree_leaves(call(*args, **kwargs)) if isinstance(y, torch.Tensor)]
    inputs = [x for x in (*pytree.tree_leaves(args), *module.parameters()) if getattr(x, "requires_grad", False)]
    live = [y for y in results if y.requires_grad]
    seeds = [torch.linspace(0.5, 1.5, y.numel()).view(y.shape) for y in live]
    gradients = torch.autograd.grad(live, inputs, seeds, allow_unused=True) if live and inputs else ()
    return results, gradients, list(module.buffers())


def check(module, args, kwargs, **options):
    """Assert that the compiled module is one graph, and does what a copy of it does."""
    twin, is_lazy = copy.deepcopy(module), isinstance(module, torch.nn.modules.lazy.LazyModuleMixin)
    jitnb.reset()
    compiled = jitnb.compile(module, fullgraph=True, **options)
    for _ in range(2):
        got, want = observe(compiled, module, args, kwargs), observe(twin, twin, args, kwargs)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
    report = jitnb.report(compiled).to_dict()
    assert not report["fallbacks"], report["fallbacks"]
    assert is_lazy or not report["recompiles"], report["recompiles"]
    return report


def main():
    from torch.testing._internal.common_modules import module_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dynamic", action="store_true", default=None)
    parser.add_argument("--samples", type=int, default=2)
    options = parser.parse_args()
    os.environ["JITNB_STRICT"] = "1"
    warnings.simplefilter("ignore")
    for info in module_db:
        if options.names and info.module_cls.__name__ not in options.names:
            continue
        for training in (True, False) if info.train_and_eval_differ else (True,):
            samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
            for sample in samples[:: -(-len(samples) // options.samples)]:
                made, passed = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                try:
                    copy.deepcopy(module)(*passed.args, **passed.kwargs)
                except Exception:  # eager itself refuses the sample
                    continue
                try:
                    check(module, passed.args, passed.kwargs, backend=options.backend, dynamic=options.dynamic)
                except Exception as error:
                    print(info.name, sample.desc, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
                    break


if __name__ == "__main__":
    main()
