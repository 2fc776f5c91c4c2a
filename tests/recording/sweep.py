"""PyTorch's operator database through the recorder alone: `python -m tests.recording.sweep [--dynamic] [NAME ...]`.

It prints each operator whose fakes differ from eager's results, or that is refused, with the reason.
"""

import argparse
import itertools
import warnings

import torch
from torch.utils import _pytree as pytree

from jitnb.recording import Refusal
from jitnb.recording.symbols import example
from tests.recording.driver import Traced


def metadata(tensor):
    shape = tuple(map(example, tensor.shape))
    strides = [example(stride) for size, stride in zip(shape, tensor.stride()) if size > 1 and 0 not in shape]
    return tensor.dtype, shape, strides, tensor.requires_grad


def check(function, args, kwargs, dynamic=None):
    """Assert that the fakes, and the results of the graph, are eager's."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    predicted = []

    def call(*tensors):
        rest = iter(tensors)
        filled = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        result = function(*args, **kwargs)
        predicted[:] = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result

    want = call(*tensors)
    real = list(predicted)
    got = Traced(call, dynamic)(*tensors)
    assert list(map(metadata, predicted)) == list(map(metadata, real)), (
        f"{list(map(metadata, predicted))} != {list(map(metadata, real))}"
    )
    if real:
        torch.testing.assert_close(pytree.tree_leaves(got), pytree.tree_leaves(want), equal_nan=True)


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 and tensor.layout is torch.strided else tensor


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dynamic", action="store_true", default=None)
    parser.add_argument("--transposed", action="store_true")
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for op in [op for op in op_db if not options.names or op.name in options.names][:: options.every]:
        is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
        if torch.float32 not in op.supported_dtypes("cpu") or "empty" in op.name or is_seeded:
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 3):
            args = (sample.input, *sample.args)
            args = pytree.tree_map_only(torch.Tensor, transposed, args) if options.transposed else args
            try:
                op.op(*args, **sample.kwargs)
            except Exception:
                continue
            try:
                check(op.op, args, sample.kwargs, options.dynamic)
            except Exception as error:
                reason = error.kind + " " + error.detail if isinstance(error, Refusal) else repr(error)
                print(op.full_name, " ".join(reason.split())[:170], flush=True)
                break


if __name__ == "__main__":
    main()
