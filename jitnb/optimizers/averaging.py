"""`AveragedModel.update_parameters`, with one kernel for the arithmetic of any of torch's averaging functions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim import swa_utils

from jitnb.optimizers.kernels import Recipe, Site, are_flat, is_plain
from jitnb.optimizers.probing import altered, arithmetic_of

Tensors = list[torch.Tensor]


def update_parameters(site: Site, averaged: swa_utils.AveragedModel, model: torch.nn.Module) -> None:
    """torch's own method does all but the arithmetic. A function of the user's is left to it whole."""
    update = swa_utils.AveragedModel.update_parameters
    of_many, of_one = averaged.multi_avg_fn, averaged.avg_fn or swa_utils.get_swa_avg_fn()
    if not averaged.n_averaged.is_cpu or getattr(of_many or of_one, "__module__", "") != swa_utils.__name__:
        return update(averaged, model)

    def average(means: Tensors, news: Tensors, count: object) -> None:
        if of_many:
            return of_many(means, news, count)
        for mean, new in zip(means, news):
            mean.copy_(of_one(mean, new, count))
        return None

    return update(altered(averaged, multi_avg_fn=lambda *args: _fused(site, average, *args)), model)


def _fused(site: Site, average: Callable[..., None], means: Tensors, news: Tensors, count: torch.Tensor) -> None:
    """torch passes tensors of one dtype and device."""
    rows = list(zip(means, news))
    fit = all(all(map(is_plain, row)) and row[0].shape == row[1].shape and are_flat(row) for row in rows)
    on_probes = lambda mean, new: average([mean], [new], float(count))
    if fit and (found := arithmetic_of(on_probes, means[0])):
        (arithmetic, numbers), lengths = found, list(map(torch.Tensor.numel, means))
        recipe = Recipe("AveragedModel.update_parameters", arithmetic, ("mean", "new"), numbers=len(numbers))
        if kernel := site.kernel(recipe, means[0], lengths):
            return kernel.launch([each for row in rows for each in row], lengths, numbers)
    return average(means, news, count)
