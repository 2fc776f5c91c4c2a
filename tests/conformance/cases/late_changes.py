"""What changes after the first call, and the errors and warnings that eager gives."""

import gc
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.conformance.observing import outcome

X = torch.tensor([-2.0, 3.0])


def _around_a_patch(f, owner, name, replacement):
    """One function meets the patch after it is compiled, and another is compiled under it."""
    results = [f[0](X)]
    with mock.patch.object(owner, name, replacement):
        results += [each(X) for each in f]
    return results + [each(X) for each in f]


@pytest.mark.breaks("native_call")
def case_array_comes_to_view_a_written_tensor(compile):
    def f(tensor, array):
        tensor += 1
        return tensor * float(array[::-1].sum())

    f, first, second = compile(f), torch.zeros(3), torch.zeros(3)
    unrelated = f(torch.zeros(3), np.zeros(3, np.float32))
    return unrelated, f(first, first.numpy()), f(second, np.from_dlpack(second))


@pytest.mark.breaks("shared_memory")
def case_input_comes_to_borrow_a_written_tensors_memory(compile):
    f, x = compile(lambda a, b: a.add_(1) * b), torch.ones(3)
    return f(torch.ones(3), torch.ones(3)), f(x, torch.from_dlpack(x))


def case_function_that_a_layer_calls_is_patched(compile):
    return _around_a_patch(
        [compile(lambda x: F.relu(x) + 1), compile(lambda x: F.relu(x) - 1)], torch, "relu", torch.abs
    )


def case_patch_reads_a_setting(compile):
    settings, original = {}, torch.relu
    f = compile(lambda x: F.relu(x) + 1)
    with mock.patch.object(torch, "relu", lambda x: original(x) * settings["scale"]):
        return [f(X) for settings["scale"] in (2, 5)]


def case_method_is_replaced_by_another(compile):
    both = [compile(lambda x: x.relu() + 1), compile(lambda x: x.relu() - 1)]
    return _around_a_patch(both, torch.Tensor, "relu", torch.Tensor.abs)


def case_method_that_a_layer_calls_is_patched(compile):
    both = [compile(lambda x: F.softmax(x, 0) + 1), compile(lambda x: F.softmax(x, 0) - 1)]
    return _around_a_patch(both, torch.Tensor, "softmax", lambda x, dim: x * 7)


@pytest.mark.breaks("native_call")
def case_special_method_is_patched(compile):
    both = [compile(lambda x: x.sin() * 2), compile(lambda x: x.cos() * 2)]
    reflected = [compile(lambda x: 2 - x.sin()), compile(lambda x: 2 - x.cos())]
    patch = lambda x, y: x + y
    return _around_a_patch(both, torch.Tensor, "__mul__", patch), _around_a_patch(
        reflected, torch.Tensor, "__rsub__", patch
    )


@pytest.mark.breaks("native_call")
def case_builtin_property_or_query_is_patched(compile):
    def both(f):
        return [compile(lambda x: f(x) + 1), compile(lambda x: f(x) - 1)]

    weight = nn.Parameter(X * 2, requires_grad=False)
    return (
        _around_a_patch(both(abs), torch.Tensor, "__abs__", lambda x: x * 5),
        _around_a_patch(both(lambda x: x.real), torch.Tensor, "real", property(torch.neg)),
        _around_a_patch(both(lambda x: x * x.numel()), torch.Tensor, "numel", lambda x: 7),
        _around_a_patch(both(lambda x: weight * x), nn.Parameter, "__mul__", lambda x, y: y),
    )


def case_attention_kernels_are_switched_off(compile):
    f, x = compile(lambda x: F.scaled_dot_product_attention(x, x, x) + 1), torch.randn(1, 1, 4, 8)
    before = f(x)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # which a CPU does not have
        return before, outcome(f, x)


@pytest.mark.breaks("shared_memory")
def case_cat_comes_to_write_over_its_operand(compile):
    f, x = compile(lambda x, out: torch.cat([x, x + 1], out=out)), torch.zeros(4)
    return f(X, torch.zeros(4)), outcome(f, x[:2], x)


def case_dtypes_are_checked_at_any_size(compile):
    def f(mask, case):
        return (mask + 0).sum() if case == "valid" else (1 - mask).sum() if case == "sub" else mask.int().softmax(1)

    f, mask = compile(f), torch.ones(1, dtype=torch.bool).expand(3000, 3000)
    return [outcome(f, mask, case) for case in ("valid", "sub", "softmax")]


def case_warning_becomes_an_error(compile):
    def f(a, b, log):
        try:
            loss = F.mse_loss(a + 1, b)
            log.append("went on")
            return loss
        except UserWarning:
            return a.sum()

    f, results, log = compile(f), [], []
    for action in ("always", "error", "error", "always"):
        with warnings.catch_warnings(record=True, action=action) as caught:
            results += [f(torch.ones(3, 1), torch.ones(3), log), len(caught)]
    return results, log


def case_warning_is_filtered_by_its_module(compile):
    f, counts = compile(lambda a, b: F.mse_loss(a + 1, b)), []
    for module in (__name__, "torch"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", module=module)
            f(torch.ones(3, 1), torch.ones(3))
        counts.append(len(caught))
    return counts


def case_numpy_warning_becomes_an_error(compile):
    f = compile(lambda x, array: x * float(np.log(array).sum()))
    with warnings.catch_warnings(action="error"):
        return [outcome(f, X, np.full(2, value)) for value in (2.0, 0.0, 3.0)]


def case_number_outgrows_the_dtype(compile):
    half, small = X.half(), X.to(torch.int8)
    calls = [
        (lambda k: half.masked_fill(half > 0, k) + 1, (1.5, 2.5, -1e9, 3.5, float("-inf"))),
        (lambda k: torch.full((2,), k) + X, (1.5, 2.5, 1e40, 3.5)),
        (lambda k: X.clamp(max=k) + 1, (1.5, 2.5, 1e40)),
        (lambda k: torch.add(X, X, alpha=k), (1.5, 2.5, 1e40)),
        (lambda k: small.clone().fill_(k) + 1, (1, 2, 300, 3)),
        (lambda k: half * k, (1.5, 2.5, 1e9)),
    ]
    compiled = [(compile(f), numbers) for f, numbers in calls]
    return [[outcome(f, number) for number in numbers] for f, numbers in compiled]


def case_tensors_can_be_swapped(compile):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.ones(2, 3)
    compiled = compile(model)
    gc.disable()  # a reference in a cycle counts too
    try:
        compiled(x).sum().backward()
        with torch.no_grad():
            compiled(x)
        references = [weakref.getweakrefcount(each) for each in (x, *model.parameters())]
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.eye(3)))
        torch.utils.swap_tensors(x, torch.zeros(2, 3))
    finally:
        gc.enable()
    return references, compiled(x)
