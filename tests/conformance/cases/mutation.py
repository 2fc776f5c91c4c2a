"""In-place updates, views, and which tensors share memory."""

import pytest
import torch


def _grid(rows, cols):
    return torch.arange(float(rows * cols)).view(rows, cols)


def case_sliding_window_shift(compile):
    """A clone protects a copy between overlapping parts of one buffer."""

    def f(window, newest):
        window[:, 2:] = window[:, :-2].clone()
        window[:, :2] = newest
        return window.sum(1)

    g = compile(f)
    window = _grid(2, 37)
    return [(g(window, torch.full((2, 2), -v)), window.clone()) for v in (1.0, 2.0)]


def case_neutral_arithmetic_gives_new_tensor(compile):
    """Arithmetic that changes no value still returns memory of its own."""

    def f(x):
        return x * 1, x - 0, x / 1.0, x**1

    x = torch.arange(4.0)
    outs = compile(f)(x)
    for i, out in enumerate(outs):
        out.add_(10 * (i + 1))
    return x, outs, [out is x for out in outs]


def case_read_before_overwrite(compile):
    """Values computed before an in-place update use the old contents."""

    def f(x):
        old = x * x
        old_total = x.sum()
        x.mul_(x)
        return old, old_total, x - old_total

    g = compile(f)
    scalar, vector = torch.tensor(3.0), torch.arange(19.0)
    return g(scalar), scalar, g(vector), vector


def case_functional_scatter_outlives_input(compile):
    """An out-of-place scatter result is untouched by a later overwrite of its base."""

    def f(board, column):
        edited = board.select_scatter(column, 1, 2)
        board.fill_(-1)
        return edited

    board = _grid(3, 4)
    edited = compile(f)(board, torch.full((3,), 99.0))
    snapshot = edited.clone()
    edited.add_(1)
    return snapshot, board


def case_indexed_write_then_permuted_read(compile):
    """An update that reads other positions of its own target sees a consistent snapshot."""

    def f(table, rows, delta):
        table.index_add_(0, rows, delta)
        table.sub_(table.roll(1, 0))

    table = _grid(5, 9) ** 2
    compile(f)(table, torch.tensor([4, 0, 4]), _grid(3, 9))
    return table


@pytest.mark.breaks("input_metadata")
def case_input_shape_changed_in_place(compile):
    """In-place shape changes reach the caller's tensor, also through a no-op conversion."""

    def f(a, b):
        a.t_()
        b.float().unsqueeze_(1)
        return a + 1, b.dim()

    g = compile(f)
    result = []
    for _ in range(2):
        a, b = _grid(2, 3), torch.arange(3.0)
        result.append((g(a, b), a, a.stride(), b))
    return result


@pytest.mark.breaks("tensor_branch")
def case_views_stay_linked_across_branch(compile):
    """Views of an intermediate keep sharing memory across a data-dependent branch."""

    def f(x):
        sheet = x + 1
        diagonal, top = sheet.diagonal(), sheet[0]
        top.mul_(2)
        if diagonal.sum() > 0:
            diagonal.neg_()
        else:
            sheet.add_(100)
        return sheet, diagonal, top

    g = compile(f)
    return g(_grid(3, 3)), g(-_grid(3, 3))


def case_outputs_alias_input_and_each_other(compile):
    """Returned views write through to the input or intermediate they came from."""

    def f(x):
        doubled = x * 2
        return x, x[1:, ::2], doubled, doubled.t()[0]

    g = compile(f)
    result = []
    for _ in range(2):
        x = _grid(3, 4)
        same, corner, doubled, column = g(x)
        corner.zero_()
        column.fill_(-5)
        result.append((same is x, x, doubled, corner.stride(), corner.storage_offset()))
    return result


def case_output_strides_follow_input(compile):
    """Pointwise results keep the memory order of a permuted input."""

    def f(x, y):
        return x.abs(), x // y, torch.copysign(x, -y), x.contiguous(), torch.zeros_like(x)

    x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
    return [(out, out.stride()) for out in compile(f)(x, torch.full((4, 2, 3), 2.0))]


def case_chained_updates_on_strided_view(compile):
    """Every step of an in-place chain lands in the view's base and nowhere else."""

    def f(part):
        part.clamp_(min=6)
        part[0].mul_(3)
        part += 0.5
        return part.sum()

    g = compile(f)
    base = _grid(4, 6)
    return g(base[:2, 1::2]), base.clone(), g(base[2:, ::2]), base
