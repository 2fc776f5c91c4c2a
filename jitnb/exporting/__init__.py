"""A module and example arguments in; out, one pure ATen graph with a signature, which can be called and saved.

`building` runs the steps: `arguments`, `capturing` (with `effects`), `purifying`, `assembling` and `size_one`.
A `program` has its calls checked by `checking`, and is stored by `files`.
"""

from jitnb.exporting.building import export
from jitnb.exporting.dimensions import Dim
from jitnb.exporting.program import ExportedProgram, load

__all__ = ["Dim", "ExportedProgram", "export", "load"]
