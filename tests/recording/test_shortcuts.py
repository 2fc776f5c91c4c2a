"""The quick ways of predicting a result's layout, miniatures and view rules, against eager's kernels."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.journal.origin import Origin
from jitnb.recording import InputHistory, Recorder, Refusal
from jitnb.recording.fakes import RecordingMode
from jitnb.recording.symbols import example


def strided(draw, shape):
    """A tensor of this shape, perhaps permuted, expanded or cut from a larger one."""
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else range(len(shape))
    held = [draw.choice([n, n, n, n, n + 2, 1]) for n in shape]
    whole = torch.empty_permuted(held, tuple(order)).fill_(1)
    return whole[tuple(slice(n) for n in shape)].expand(shape)


def regrouped(draw, shape):
    sizes = []
    for size in shape:
        if sizes and draw.random() < 0.4:
            sizes[-1] *= size
        else:
            sizes += draw.choice([[size], [size], [1, size], [2, size // 2], [size, 1]])
    if draw.random() < 0.5:
        sizes[draw.randrange(len(sizes))] = -1
    return sizes


def random_call(draw):
    shape = [draw.choice([1, 1, 4, 5, 6, 7]) for _ in range(draw.randint(1, 4))]
    x, dim = strided(draw, shape), lambda: draw.randint(-len(shape), len(shape))
    other = lambda: strided(draw, [draw.choice([n] * 6 + [1, 1, 3]) for n in shape[draw.randrange(len(shape)) :]])
    longer = lambda dim: strided(draw, [9 if i == dim % len(shape) else n for i, n in enumerate(shape)])
    return draw.choice(
        [
            lambda: (torch.Tensor.view, x, regrouped(draw, shape)),
            lambda: (torch.Tensor.view, x, regrouped(draw, shape)),
            lambda: (torch.Tensor.expand, x, [draw.choice([-1, n, n, 3]) for n in shape]),
            lambda: (torch.transpose, x, dim(), dim()),
            lambda: (torch.permute, x, draw.sample(range(len(shape)), len(shape))),
            lambda: (torch.unsqueeze, x, dim()),
            lambda: (torch.select, x, dim(), draw.randint(-7, 7)),
            lambda: (torch.ops.aten.slice.Tensor, x, dim(), *draw.choices([None, None, -5, -2, -1, 0, 1, 2, 5], k=2)),
            lambda: (lambda x, dim: x.unbind(dim)[-1], x, dim()),
            lambda: (lambda x, *how: x.split(*how)[-1], x, draw.randint(0, 5), dim()),
            lambda: (lambda x, y, dim: torch.cat([x, y, x], dim), x, longer(along := dim()), along),
            lambda: (draw.choice([torch.argmax, torch.var]), x, dim()),
            lambda: (F.batch_norm, strided(draw, [3, *shape]), *torch.ones(4, shape[0]), draw.random() < 0.5),
            lambda: (torch.roll, x, 2, dim()),
            lambda: (torch.flip, x, [dim()]),
            lambda: (draw.choice([torch.mv, torch.dot, F.binary_cross_entropy_with_logits]), x, other()),
            lambda: (torch.Tensor.index_add_, x, (along := dim()), torch.zeros(9, dtype=torch.int64), longer(along)),
            lambda: (torch.add, x, other()),
            lambda: (draw.choice([torch.Tensor.mul_, torch.Tensor.div_]), x, other()),
            lambda: (torch.Tensor.add_, x.long(), draw.choice([2, 0.5, other()])),
            lambda: (torch.lt, other().double(), x),
            lambda: (torch.where, other() > 0, x, other()),
            lambda: (draw.choice([torch.clone, torch.exp, torch.Tensor.half, torch.zeros_like, F.gelu]), x),
            lambda: (draw.choice([torch.sum, torch.softmax, torch.cumsum]), x, dim()),
            lambda: (torch.layer_norm, x, shape[-1:], other()),
            lambda: (torch.mm, x, strided(draw, [draw.choice([shape[-1], 4]), 3])),
            lambda: (torch.Tensor.__getitem__, x, torch.zeros(3, 2, dtype=torch.int64)),
        ]
    )()


def layout(x):
    return [example(n) for n in x.shape], [example(n) for n in x.stride()], example(x.storage_offset()), x.dtype


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("dynamic", "calls"), [(False, 1200), (True, 250)])
def test_a_shortcut_gives_eagers_layout_and_never_hides_an_error(monkeypatch, dynamic, calls):
    taken, shortcut = [], RecordingMode._shortcut
    monkeypatch.setattr(RecordingMode, "_shortcut", lambda *args: taken.append(shortcut(*args)) or taken[-1])
    draw, origin, quick = random.Random(0), Origin("test", 1), 0
    for _ in range(calls):
        function, *args = random_call(draw)
        recorder = Recorder(InputHistory(), dynamic)
        fakes = [
            recorder.add_tensor(x, i, "x", "user", origin) if torch.is_tensor(x) else x for i, x in enumerate(args)
        ]
        taken.clear()
        try:
            want = function(*args)
        except (RuntimeError, IndexError, ValueError):
            with contextlib.suppress(Refusal):
                recorder.call(function, fakes, {}, origin)
                assert taken == [None]  # torch's own fake `view` lets a few through
            continue
        got = recorder.call(function, fakes, {}, origin)
        if taken and all(each is not None for each in taken):
            quick += 1
            assert layout(got) == layout(want), (function, [layout(x) if torch.is_tensor(x) else x for x in args])
    assert quick > calls / 4


def test_sizes_that_were_equal_by_chance_are_not_taken_for_equal():
    def f(x, y):
        return (x.t().reshape(-1, 2) * 2).sum(0), x + y

    compiled = jitnb.compile(f, dynamic=True)
    for shapes in [((4, 4), (4, 4)), ((6, 4), (6, 4)), ((6, 4), (1, 4)), ((2, 6), (2, 6))]:
        x, y = map(torch.randn, shapes)
        torch.testing.assert_close(compiled(x, y), f(x, y))
    with pytest.raises(RuntimeError, match="must match"):
        compiled(torch.ones(6, 4), torch.ones(8, 4))
