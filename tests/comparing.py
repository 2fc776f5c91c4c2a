"""Compares what compiled code gave with what eager gave, through any nesting of dicts, lists and tuples."""

import torch

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # generated code sums in another order than eager does


def same_operators(got, want, path):
    """For results that ATen computed on both sides."""
    assert type(got) is type(want), f"{path}: {got!r}, eager gives {want!r}"
    if isinstance(want, float):
        assert got == want, f"{path}: {got!r}, eager gives {want!r}"
    else:
        _close(got, want, path)


def float32_rounding(got, want, path):
    if isinstance(want, float):
        assert type(got) is type(want), f"{path}: {got!r}, eager gives {want!r}"
        got, want = torch.tensor(got), torch.tensor(want)
    _close(got, want, path, equal_nan=True, **(ROUNDING if want.dtype == torch.float32 else {}))


def any_rounding(got, want, path):
    assert type(got) is type(want), f"{path}: {got!r}, eager gives {want!r}"
    _close(got, want, path, **ROUNDING)


def assert_same(got, want, path="result", numbers=same_operators):
    """`numbers` compares each pair of tensors or floats."""
    if isinstance(want, torch.Tensor | float):
        return numbers(got, want, path)
    assert type(got) is type(want), f"{path}: {got!r}, eager gives {want!r}"
    if isinstance(want, dict):
        assert_same(list(got), list(want), f"the keys of {path}", numbers)
        for key, ours, theirs in zip(want, got.values(), want.values()):
            assert_same(ours, theirs, f"{path}[{key!r}]", numbers)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{path}: {len(got)} items, eager gives {len(want)}"
        for position, (ours, theirs) in enumerate(zip(got, want)):
            assert_same(ours, theirs, f"{path}[{position}]", numbers)
    else:
        assert got == want, f"{path}: {got!r}, eager gives {want!r}"


def assert_same_with_strides(got, want):
    """Of two sequences of tensors. The stride of a dimension of size 1 means nothing."""

    def numbers(ours, theirs, path):
        _close(ours, theirs, path, equal_nan=True, **ROUNDING)
        assert all(size <= 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride())), path

    assert_same(list(got), list(want), numbers=numbers)


def _close(got, want, path, **tolerance):
    torch.testing.assert_close(got, want, msg=lambda message: f"{path}: {message}", **tolerance)
