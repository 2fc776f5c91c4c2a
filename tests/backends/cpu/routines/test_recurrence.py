"""The loop over time with the vectors of other processors. `tests/recording/test_layers.py` has every kind of layer."""

import pytest
import torch

from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.recurrent import RecurrentLayers
from jitnb.options import Options
from tests.backends.cpu.routines.checking import emulated_avx512, narrower_machine


@pytest.mark.parametrize("make_machine", [emulated_avx512, lambda: narrower_machine("sse2")])
def test_an_lstm_whose_last_panel_and_strip_are_partial(make_machine):
    machine, layer = make_machine(), torch.nn.LSTM(3, 70)
    x, first, cell = (torch.randn(shape, requires_grad=True) for shape in ((3, 27, 3), (1, 27, 70), (1, 27, 70)))
    tensors, options = [x, first, cell, *layer.parameters()], [True, 1, 0.0, True, False, False]
    layers, wanted = RecurrentLayers(machine, CpuTarget(Options(), machine).build), [True] * len(tensors)
    *results, token = layers.whole_call("lstm", tensors, options, wanted)
    output, last = layer(x, (first, cell))
    torch.testing.assert_close(results, [output, *last])
    arriving = list(map(torch.randn_like, results))
    gradients = layers.whole_call_backward("lstm", tensors, options, wanted, token, arriving)
    torch.testing.assert_close(gradients, torch.autograd.grad([output, *last], tensors, arriving), rtol=1e-4, atol=1e-5)
    assert token.tape
