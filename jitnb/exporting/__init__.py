"""A module and example arguments in; out, one pure ATen graph with a signature, which can be called and saved."""

from jitnb.exporting.building import export
from jitnb.exporting.dimensions import Dim
from jitnb.exporting.program import ExportedProgram, load

__all__ = ["Dim", "ExportedProgram", "export", "load"]
