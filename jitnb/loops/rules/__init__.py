"""One lowering rule for each ATen operator that becomes generated code. Importing a module here registers its rules."""

from jitnb.loops.rules import (  # noqa: F401
    activations,
    arithmetic,
    factories,
    fourier,
    gathering,
    joining,
    losses,
    normalisation,
    padding,
    products,
    reductions,
    resampling,
    sampling,
    scans,
    scattering,
    small_matrices,
    sorting,
    views,
    windows,
)

# isort: split
from jitnb.loops.rules import complex_numbers  # noqa: F401 (it builds on the rules above)
