"""Capture on its own: each graph runs as it was recorded, so a difference from eager is capture's."""

from jitnb.capture import Compiler
from jitnb.journal.book import Journal
from jitnb.options import Options


class Capture:
    def __init__(self):
        self.journal = Journal()
        self.compiler = Compiler(lambda graph, *_: graph.module.forward, self.journal)

    def __call__(self, target, **options):
        return self.compiler.compile(target, Options(**options))

    def _all(self, name):
        return [record for unit in self.journal.units for record in getattr(unit, name)]

    graphs = property(lambda self: self._all("graphs"))
    breaks = property(lambda self: self._all("breaks"))
    fallbacks = property(lambda self: self._all("fallbacks"))
    recompiles = property(lambda self: self._all("recompiles"))
    variants = property(lambda self: self._all("variants"))

    @property
    def kinds(self):
        return [each.kind for each in self.breaks]

    @property
    def changes(self):
        return [(each.name, each.old, each.new) for record in self.recompiles for each in record.changes]


def run_cell(source, namespace, name="<cell>"):
    """Define things as a notebook does: in a file of their own, in a namespace that lives on."""
    namespace.setdefault("__name__", "__main__")
    exec(compile(source, name, "exec"), namespace)
    return namespace
