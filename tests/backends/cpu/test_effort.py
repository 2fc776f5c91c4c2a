"""Steps that take a tiny share of a graph's time are not optimised, and compute the same."""

import pytest
import torch

import jitnb
from jitnb.backends.cpu import modules
from tests.backends.cpu import random_kernels
from tests.backends.cpu.by_hand import HOST, NARROWER

pytestmark = pytest.mark.skipif(not HOST.is_x86 or HOST.has_avx512, reason="everything is optimised on this processor")


def unoptimised(function, *arguments):
    compiled = jitnb.compile(function)
    torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    report = jitnb.report(compiled)
    kernels = report.to_dict()["kernels"]
    return {each["name"].split("_")[0] for each in kernels if "not optimised" in report.listing(each["id"], "llvm")}


def test_only_what_is_minor_is_left_unoptimised():
    x, w, few, many = torch.randn(64, 256), torch.randn(256, 256), torch.randn(9), torch.randn(50_000)
    assert unoptimised(lambda x, w, few, many: (x @ w, few.sin(), many.cos()), x, w, few, many) == {"mm", "sin"}
    assert unoptimised(lambda few, many: (few.sin(), many.cos()), few, many) == {"sin"}
    assert unoptimised(lambda few: few.sin(), few) == set()


def test_a_step_that_may_outgrow_the_products_is_optimised():
    x, w, few = torch.randn(64, 256), torch.randn(256, 256), torch.randn(900)
    jitnb.mark_dynamic(few, 0)
    assert unoptimised(lambda x, w, few: (x @ w, few.sin()), x, w, few) == {"mm"}


@pytest.mark.parametrize("machine", NARROWER.values(), ids=NARROWER)
def test_random_kernels_without_optimisation(monkeypatch, machine):
    monkeypatch.setattr(modules, "not_worth_optimising", lambda steps, *_: set(steps))
    for seed in range(300, 325):
        random_kernels.check(seed, machine)
