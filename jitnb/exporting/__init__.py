"""`jitnb.export` turns one call into a program: a pure ATen graph with a signature, which can be called and saved.

For `nn.Sequential(nn.Linear(8, 4), nn.ReLU())`, the weight and the bias become inputs, next to the argument:

    (p_0_weight, p_0_bias, input)  ->  relu(addmm(p_0_bias, input, t(p_0_weight)))

`building` runs the steps in order. `arguments` copies the example and marks what varies. `capturing` calls capture,
and `effects` refuses state that a program cannot keep. `purifying` calls autograd's tracer. `assembling` names the
inputs and outputs, and `size_one` tests whether a size may be 1. A `program` has each call checked by `checking`,
and is stored by `files`.
"""

from jitnb.exporting.building import export
from jitnb.exporting.dimensions import Dim
from jitnb.exporting.program import ExportedProgram, load

__all__ = ["Dim", "ExportedProgram", "export", "load"]
