"""Fits a break's hint to whose code it is in. Nobody can rewrite a library, so there the hint is for its caller."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jitnb.capture.breaks import KINDS, Break, Hint
from jitnb.capture.ownership import is_library_file, is_our_file, is_third_party_file, validates_distributions

# The arguments or the caller's own loop cause these, wherever they come to light.
_CAUSED_BY_THE_CALLER = {"unsupported_tensor", "shared_memory", "varying", "outside_iterator", "active_mode"}
# The hints of these kinds rewrite the line that breaks, so they are of no use inside any library. Those of the other
# kinds still apply to a call of torch or the standard library, such as `torch.manual_seed` or `random.choice`.
_CAUSED_BY_THE_LINE = {"tensor_branch", "assertion", "library_check", "tensor_value", "data_dependent_shape"}
_CAUSED_BY_THE_LINE |= {"input_metadata", "unsupported_code", "long_loop", "live_generator"}


def fitted(cause: Break, files: Sequence[str]) -> Break:
    """`cause`, with a hint that the user can follow. `files` are those of the running frames, outermost first."""
    inside = [file for file in itertools.takewhile(is_library_file, reversed(files)) if not is_our_file(file)]
    if not inside or KINDS[cause.kind].is_boundary or cause.kind in _CAUSED_BY_THE_CALLER:
        return cause
    if cause.kind in ("assertion", "library_check") and validates_distributions(inside[0]):
        cause.hint = Hint.VALIDATION
    elif cause.kind in _CAUSED_BY_THE_LINE or any(map(is_third_party_file, inside)):
        cause.hint = Hint.LIBRARY
    return cause
