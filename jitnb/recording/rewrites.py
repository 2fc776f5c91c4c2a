"""Calls that are recorded as something else, because their fake versions would lose a check or freeze a symbol."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from jitnb.recording.refusal import Refusal
from jitnb.recording.symbols import Scalar, specialize
from jitnb.recording.whole_calls import call_whole
from jitnb.torch_private import (
    SYMBOLIC,
    Arguments,
    Keywords,
    are_functorch_transforms_active,
    has_symbolic_sizes,
    is_onednn_enabled,
    pytree,
    register_fake,
    set_onednn_enabled,
)

Sizes = int | Sequence[int]

MAX_UNROLLED_CELLS = 48  # steps times layers times directions; each costs about 40 operators in training


def one_hot(tensor: torch.Tensor, num_classes: int) -> torch.Tensor:
    """As a scatter, which rejects a bad class as eager does."""
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


def tensor_of_numbers(
    data: object, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> torch.Tensor:
    """`torch.tensor` of nested lists that hold run-time numbers or one-element tensors."""
    if dtype is None:
        dtypes = [_dtype_of(leaf) for leaf in pytree.tree_leaves(data)]
        dtype = dtypes[0]
        for other in dtypes:
            dtype = torch.promote_types(dtype, other)
    if isinstance(data, list | tuple):
        return torch.stack([tensor_of_numbers(item, dtype, device) for item in data])
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(device=device or torch.get_default_device(), dtype=dtype)
    return torch.full((), data, dtype=dtype, device=device)


def _dtype_of(leaf: object) -> torch.dtype:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype
    if isinstance(leaf, bool):
        return torch.bool
    return torch.int64 if isinstance(leaf, int | torch.SymInt) else torch.get_default_dtype()


def get_item(tensor: torch.Tensor, index: object) -> torch.Tensor:
    selected, rest = _select_symbols(tensor, index)
    return selected[rest] if rest else selected


def set_item(tensor: torch.Tensor, index: object, value: object) -> None:
    selected, rest = _select_symbols(tensor, index)
    selected[rest] = value


def _select_symbols(tensor: torch.Tensor, index: object) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Apply the subscripts that are symbols, which PyTorch's indexing would turn into constants, and return the rest.

    Eager also applies ints before any tensor subscript, so the result's dimensions come in the same order.
    """
    parts = index if isinstance(index, tuple) else (index,)
    dim = 0
    for position, part in enumerate(parts):
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(dim, part)
        elif part is ...:
            dim = tensor.dim() - sum(map(_dimensions_taken, parts[position + 1 :]))
        else:
            dim += _dimensions_taken(part)
    return tensor, tuple(part for part in parts if not isinstance(part, torch.SymInt))


def _dimensions_taken(part: object) -> int:
    if isinstance(part, list | tuple):
        part = torch.as_tensor(part)
    if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def power(base: torch.Tensor | Scalar, exponent: torch.Tensor | Scalar) -> torch.Tensor:
    """With the run-time number as a tensor, since the derivative of `pow` branches on a number's value."""
    tensor: torch.Tensor = base if isinstance(base, torch.Tensor) else exponent
    if tensor.dtype not in (torch.float32, torch.float64):
        return torch.pow(specialize(base), specialize(exponent))
    return torch.pow(*(each if each is tensor else tensor.new_full((), each) for each in (base, exponent)))


RESAMPLERS = {
    **{("nearest", n, False): f"upsample_nearest{n}d" for n in (1, 2, 3)},
    **{("nearest-exact", n, False): f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)},
    **{(mode, n, False): f"upsample_{mode}{n}d" for mode, n in [("linear", 1), ("bilinear", 2), ("trilinear", 3)]},
    ("bicubic", 2, False): "upsample_bicubic2d",
    **{(mode, 2, True): f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic")},
}


def interpolate(
    input: torch.Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """With symbolic sizes PyTorch would use index arithmetic, which at some scales picks other pixels than eager."""
    rank = input.dim() - 2
    per_axis = lambda value: list(value) if isinstance(value, list | tuple) else [value] * rank
    scales = [scale and float(scale) for scale in per_axis(scale_factor)]
    if size is None:
        size = [_scaled(n, scale) for n, scale in zip(input.shape[2:], scales, strict=True)]
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    resample = getattr(torch.ops.aten, RESAMPLERS[mode, rank, antialias]).default
    return resample(input, per_axis(size), *corners, *([] if recompute_scale_factor else scales))


def _scaled(size: int, scale: float) -> Any:
    """`int(size * scale)`, without pinning the size. Where the product is exact, so is arithmetic on ints."""
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator if numerator < 1 << 20 else torch.sym_int(torch.sym_float(size) * scale)


def unrolled_lstm(*args: object) -> Any:
    """oneDNN's fused layer hands its backward a workspace whose size no fake tensor knows."""
    was_enabled = is_onednn_enabled()
    set_onednn_enabled(False)
    try:
        return torch.lstm(*args)
    finally:
        set_onednn_enabled(was_enabled)


def _whole_recurrent(name: str) -> Callable[..., Any]:
    def recurrent(
        x: torch.Tensor, state: torch.Tensor, weights: Sequence[torch.Tensor], *options: int
    ) -> tuple[torch.Tensor, ...]:
        if torch.is_autocast_enabled("cpu"):
            raise Refusal("recurrent", "under autocast the result's dtype depends on the kernel")
        *others, is_batch_first = map(specialize, options)
        steps_first = lambda tensor: tensor.transpose(0, 1) if is_batch_first else tensor
        tensors = [steps_first(x), *(state if name == "lstm" else [state]), *weights]
        output, *last = call_whole(name, tensors, [*others, False])
        return steps_first(output), *last

    recurrent.__name__ = recurrent.__qualname__ = f"whole_{name}"
    return recurrent


def _rewrite_recurrent(
    unrolled: Callable[..., object] | None,
    whole: Callable[..., object],
    x: torch.Tensor,
    state: torch.Tensor,
    weights: Sequence[torch.Tensor],
    *options: int,
) -> Any:
    """Unrolling a long sequence compiles slowly, and unrolling a varying one compiles again for every length."""
    if not isinstance(options[0], bool):  # the overload that takes batch sizes has its weights here
        raise Refusal("recurrent", "the sequences are packed")
    if not x.is_cpu:
        raise Refusal("recurrent", "cuDNN would run it")
    _, layers, _, _, is_bidirectional, is_batch_first = options
    steps = x.shape[is_batch_first]
    is_short = not isinstance(steps, torch.SymInt) and steps * layers * (1 + is_bidirectional) <= MAX_UNROLLED_CELLS
    return unrolled if is_short else whole


_REDUCTIONS = ("none", "mean", "sum")  # ATen numbers them in this order


def whole_ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor | Sequence[int],
    target_lengths: torch.Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu"):
        log_probs = log_probs if log_probs.dtype is torch.float64 else log_probs.float()
    lengths = [n if isinstance(n, torch.Tensor) else tensor_of_numbers(n) for n in (input_lengths, target_lengths)]
    options = [specialize(blank), _REDUCTIONS.index(reduction), zero_infinity]
    return call_whole("ctc_loss", [log_probs, targets, *lengths], options)[0]


def _rewrite_ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor | Sequence[int],
    target_lengths: torch.Tensor | Sequence[int],
    *_: object,
    **__: object,
) -> Any:
    kinds = {isinstance(lengths, torch.Tensor) for lengths in (input_lengths, target_lengths)}
    return whole_ctc_loss if log_probs.is_cpu and len(kinds) == 1 else None


def lerp(start: torch.Tensor, end: torch.Tensor, weight: torch.Tensor | Scalar) -> torch.Tensor:
    """With the run-time number as a tensor, since `lerp` picks its formula by a number's value."""
    return start.lerp(end, start.new_full((), weight))


def lerp_(start: torch.Tensor, end: torch.Tensor, weight: torch.Tensor | Scalar) -> torch.Tensor:
    return start.lerp_(end, start.new_full((), weight))


def _rewrite_lerp(
    replacement: Callable[..., object], start: torch.Tensor, end: torch.Tensor, weight: torch.Tensor | Scalar
) -> Any:
    return replacement if isinstance(weight, SYMBOLIC) and start.dtype in (torch.float32, torch.float64) else None


def normal(mean: Any, std: torch.Tensor | Scalar, size: Sizes | None = None) -> torch.Tensor:
    """The same draws, scaled afterwards, since `normal` takes its numbers as constants."""
    draws = torch.randn(size) if size is not None else torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
    return draws * std + mean


def _rewrite_normal(mean: torch.Tensor | Scalar, std: torch.Tensor | Scalar, size: Sizes | None = None) -> Any:
    if isinstance(mean, torch.Tensor):
        is_plain = size is None and mean.is_contiguous() and not mean.requires_grad
        dtype = mean.dtype
    else:
        is_plain, dtype = size is not None, torch.get_default_dtype()
    fits = is_plain and dtype in (torch.float32, torch.float64) and not isinstance(std, torch.Tensor)
    return normal if fits and (isinstance(mean, SYMBOLIC) or isinstance(std, SYMBOLIC)) and std >= 0 else None


def _dropped_out(name: str, ones: torch.Tensor, p: float) -> torch.Tensor:
    return getattr(F, name)(ones, p)


_LIBRARY = torch.library.Library("jitnb", "FRAGMENT")
_LIBRARY.define("dropped_out(str name, Tensor ones, Scalar p) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_LIBRARY.impl("dropped_out", _dropped_out, "CPU")
register_fake("dropped_out", lambda name, ones, p: torch.empty_like(ones), _LIBRARY)


def _dropout_rewrite(name: str) -> Callable[..., Any]:
    """ATen takes `p` as a constant. An operator of our own takes it at run time, and draws eager's mask."""

    def dropout(input: torch.Tensor, p: float, training: bool = True, inplace: bool = False) -> torch.Tensor:
        return input * torch.ops.jitnb.dropped_out(name, torch.ones_like(input), p)

    def rewrite(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        is_plain = input.is_cpu and input.is_floating_point() and not inplace and input.numel() > 0
        return dropout if isinstance(p, torch.SymFloat) and training and is_plain and 0 < p <= 1 else None

    dropout.__name__ = dropout.__qualname__ = f"varying_{name}"
    return rewrite


def _rewrite_subscript(tensor: torch.Tensor, index: object, *value: object) -> Any:
    has_symbol = any(isinstance(part, torch.SymInt) for part in (index if isinstance(index, tuple) else (index,)))
    return (set_item if value else get_item) if has_symbol else None


def _rewrite_power(base: torch.Tensor | Scalar, exponent: torch.Tensor | Scalar) -> Any:
    has_history = any(getattr(each, "requires_grad", False) for each in (base, exponent))
    return power if has_history and (isinstance(base, SYMBOLIC) or isinstance(exponent, SYMBOLIC)) else None


def _rewrite_interpolate(
    input: torch.Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    varies = any(isinstance(each, SYMBOLIC) for each in pytree.tree_leaves((size, scale_factor)))
    is_well_formed = (
        (mode, input.dim() - 2, antialias) in RESAMPLERS
        and (size is None) != (scale_factor is None)
        and (align_corners is None or not mode.startswith("nearest"))
        and not (recompute_scale_factor and size is not None)
    )
    return interpolate if is_well_formed and (varies or has_symbolic_sizes(input)) else None


def _rewrite_one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Any:
    return one_hot if tensor.dtype is torch.int64 and num_classes > 0 else None


def _rewrite_tensor(data: object, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
    leaves = pytree.tree_leaves(data)
    is_scalar = [
        leaf.numel() == 1 if isinstance(leaf, torch.Tensor) else isinstance(leaf, (int, float, *SYMBOLIC))
        for leaf in leaves
    ]
    varies = any(isinstance(leaf, (torch.Tensor, *SYMBOLIC)) for leaf in leaves)
    return tensor_of_numbers if varies and all(is_scalar) and not isinstance(data, torch.Tensor) else None


# A function -> given its arguments, the function to record in its place, or None.
_REWRITES: dict[Any, Callable[..., Any]] = {
    F.one_hot: _rewrite_one_hot,
    F.interpolate: _rewrite_interpolate,
    **dict.fromkeys((operator.pow, pow, torch.pow, torch.Tensor.pow, torch.Tensor.__pow__), _rewrite_power),
    **dict.fromkeys((operator.getitem, torch.Tensor.__getitem__), _rewrite_subscript),
    **dict.fromkeys((operator.setitem, torch.Tensor.__setitem__), _rewrite_subscript),
    **dict.fromkeys((torch.lerp, torch.Tensor.lerp), partial(_rewrite_lerp, lerp)),
    torch.Tensor.lerp_: partial(_rewrite_lerp, lerp_),
    torch.normal: _rewrite_normal,
    **{getattr(F, name): _dropout_rewrite(name) for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")},
    F.ctc_loss: _rewrite_ctc_loss,
    **{
        getattr(torch, name): partial(_rewrite_recurrent, unrolled, _whole_recurrent(name))
        for name, unrolled in {"lstm": unrolled_lstm, "gru": None, "rnn_tanh": None, "rnn_relu": None}.items()
    },
    torch.tensor: _rewrite_tensor,
    torch.as_tensor: _rewrite_tensor,
}
_signature = cache(inspect.signature)


def rewritten(function: Callable[..., object], args: Arguments, kwargs: Keywords) -> Any:
    if function not in _REWRITES:
        return function
    try:
        _signature(_REWRITES[function]).bind(*args, **kwargs)
    except TypeError:  # arguments that the replacement does not take
        return function
    return _REWRITES[function](*args, **kwargs) or function


def contiguous(tensor: torch.Tensor, *args: torch.memory_format, **kwargs: torch.memory_format) -> torch.Tensor:
    """Always a node. A batch of tensors may need the copy where one of them does not."""
    return tensor.contiguous(*args, **kwargs)[...]


def gather_item(tensor: torch.Tensor, index: object) -> torch.Tensor:
    """`row[label]`. Under `vmap` it gathers. On plain fakes, which give only a shape, it reads no label."""
    if are_functorch_transforms_active():
        return tensor[index]
    parts = index if isinstance(index, tuple) else (index,)
    return tensor[tuple(0 if _is_position(part) else part for part in parts)].clone()


def _is_position(part: object) -> bool:
    return isinstance(part, torch.Tensor) and part.dim() == 0 and part.dtype in (torch.int64, torch.int32)


def under_transform(
    function: Callable[..., object], replacement: Callable[..., object], args: Sequence[object]
) -> Callable[..., object]:
    """What to record in a function that `torch.func` transforms, which has no rules for operators of our own."""
    if function in (operator.getitem, torch.Tensor.__getitem__):
        parts = args[1] if isinstance(args[1], tuple) else args[1:]
        listed = [part for part in parts if isinstance(part, torch.Tensor | list | tuple | bool)]
        if listed and all(map(_is_position, listed)):
            return gather_item
    if _REWRITES.get(function) is _rewrite_power and len(args) == 2 and any(isinstance(x, SYMBOLIC) for x in args):
        return power  # whether an operand has a history is not known here
    if function is torch.Tensor.contiguous:
        return contiguous
    if replacement not in (function, one_hot, get_item, set_item, interpolate, lerp, lerp_, power):
        raise Refusal("unsupported_operator", getattr(function, "__name__", ""))
    return replacement
