"""Every layer and loss in `torch.nn`, compiled: `python -m tests.recording.layers [NAME ...]`.

It prints each one that is not a single graph with eager's results and gradients.
"""

import argparse
import copy
import os
import warnings

import torch
from torch import nn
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


def others():
    """The layers for which PyTorch's module database has no sample that runs: a module, and its arguments."""
    x = lambda *shape: torch.randn(shape, requires_grad=True)
    for rank in (1, 2, 3):
        shape = (2, 4, *[6] * rank)
        pooled, indices = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True)(torch.randn(shape))
        yield getattr(nn, f"MaxUnpool{rank}d")(2), pooled.requires_grad_(), indices
        for name in ("Dropout", "LazyBatchNorm", "LazyInstanceNorm"):
            yield getattr(nn, f"{name}{rank}d")(), x(*shape)
    for module in [
        nn.AlphaDropout(), nn.ChannelShuffle(2), nn.CrossMapLRN2d(3), nn.Dropout(), nn.FeatureAlphaDropout(),
        nn.Flatten(), nn.FractionalMaxPool2d(2, output_ratio=0.5), nn.Hardsigmoid(), nn.LazyLinear(3),
        nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.RReLU(), nn.Identity(), nn.Sequential(nn.Tanh()),
        nn.SyncBatchNorm(4).eval(), nn.Unflatten(1, (2, 2)), nn.Unfold(2), nn.Upsample(scale_factor=2),
        nn.UpsamplingBilinear2d(size=7), nn.UpsamplingNearest2d(size=7),
    ]:  # fmt: skip
        yield module, x(2, 4, 6, 6)
    yield nn.FractionalMaxPool3d(2, output_size=3), x(2, 2, 6, 6, 6)
    yield nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 2), x(3, 2, 4), x(5, 2, 4)
    yield nn.Fold(3, 2), x(2, 8, 4)
    yield nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2]), x(3, 8), torch.tensor([0, 5, 3])
    yield nn.NLLLoss2d(), x(1, 3, 2, 2), torch.tensor([[[0, 1], [2, 1]]])
    for mode in ("sum", "mean", "max"):
        yield nn.EmbeddingBag(5, 3, mode=mode), torch.tensor([1, 4, 4, 0]), torch.tensor([0, 3])
    for module in (nn.CosineSimilarity(), nn.PairwiseDistance()):
        yield module, x(3, 4), x(3, 4)
    for module in (nn.TripletMarginLoss(), nn.TripletMarginWithDistanceLoss()):
        yield module, x(3, 4), x(3, 4), x(3, 4)


def samples(count):
    """A module, its arguments and its keyword arguments, about `count` times for each layer and training mode."""
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            found = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
            for sample in found[:: -(-len(found) // count)]:
                made, passed = sample.constructor_input, sample.forward_input
                yield info.module_cls(*made.args, **made.kwargs).train(training), passed.args, passed.kwargs
    for module, *args in others():
        yield module, args, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dynamic", action="store_true", default=None)
    parser.add_argument("--samples", type=int, default=2)
    options = parser.parse_args()
    os.environ["JITNB_STRICT"] = "1"
    warnings.simplefilter("ignore")
    tried, failed = set(), set()
    for module, args, kwargs in samples(options.samples):
        name, is_lazy = type(module).__name__, isinstance(module, nn.modules.lazy.LazyModuleMixin)
        if name in failed or (options.names and name not in options.names):
            continue
        try:
            copy.deepcopy(module)(*args, **kwargs)
        except Exception:  # eager itself refuses the sample
            continue
        tried.add(name)
        try:
            report = check(module, args, kwargs, backend=options.backend, dynamic=options.dynamic)
            assert is_lazy or (len(report["graphs"]) <= 1 and not report["breaks"]), report["breaks"]
        except Exception as error:
            print(name, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
            failed.add(name)
    print(f"{len(tried - failed)} of {len(tried)} layers pass")


if __name__ == "__main__":
    main()
