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
from jitnb.loops.rules.table import COMPLEX_RULES, RULES

_SHIPPED = dict(RULES), dict(COMPLEX_RULES)


def are_as_shipped() -> bool:
    """Whether no user has added, replaced or removed a rule."""
    return _SHIPPED == (RULES, COMPLEX_RULES)
