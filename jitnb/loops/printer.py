"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jitnb.journal.quoting import shown
from jitnb.loops import ir
from jitnb.loops.passes import Pass, passes_of
from jitnb.loops.program import Handle, LibraryCall
from jitnb.loops.routines import Routine
from jitnb.torch_private import pytree

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LONGEST_EXPRESSION = 60  # characters, past which a value gets a line of its own


def step_text(step: ir.Step) -> str:
    if isinstance(step, ir.Kernel):
        return _KernelPrinter(step).text()
    if isinstance(step, Routine):
        results, operands = (", ".join(map(_tensor_text, views)) for views in (step.results, step.operands))
        call = f"{results} = {type(step).__name__}({operands})"
        return f"{call}\n{step_text(step.epilogue)}" if step.epilogue else call
    assert isinstance(step, LibraryCall)
    arguments = [*map(_tree_text, step.args), *(f"{name}={_tree_text(arg)}" for name, arg in step.kwargs.items())]
    return f"{_tree_text(step.results)} = {function_name(step.function)}({', '.join(arguments)})"


def function_name(function: Any) -> str:
    return (
        str(function.overloadpacket) if hasattr(function, "overloadpacket") else getattr(function, "__name__", "call")
    )


def _tensor_text(item: object) -> str:
    if isinstance(item, ir.BufferView):
        return f"{item.buffer.name}[{' x '.join(map(str, item.shape))}]"
    return item.buffer.name if isinstance(item, Handle) else shown(item)


def _tree_text(tree: object) -> str:
    inside = ", ".join(map(_tensor_text, pytree.tree_leaves(tree)))
    return f"[{inside}]" if isinstance(tree, list | tuple) else inside


def _loop_header(axes: tuple[ir.Axis, ...]) -> str:
    names, extents = ", ".join(axis.name for axis in axes), ", ".join(str(axis.extent) for axis in axes)
    return f"for {names} in {'range' if len(axes) == 1 else 'grid'}({extents}):"


class _KernelPrinter:
    """Each pass over the reduction axes is one inner loop. A value used in several passes is shown in each."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.inner = frozenset(kernel.reduction_axes)
        self.values = ir.values_in(kernel)
        self.uses = Counter([*ir.roots_of(kernel), *(operand for value in self.values for operand in value.operands)])
        self.written = {store.buffer for store in kernel.stores}
        self.known: dict[ir.Value, str] = {}
        self.lines: list[str] = []
        self.loop: list[str] = []
        self.name_count = 0

    def text(self) -> str:
        passes, ending = passes_of(self.kernel)
        for work in (*passes, ending):
            self._pass(work)
        header = [_loop_header(self.kernel.axes)] if self.kernel.axes else []
        return "\n".join(header + ["    " * len(header) + line for line in self.lines])

    def _pass(self, work: Pass) -> None:
        """Its stores come last, since every load sees the old contents."""
        for check in work.checks:
            self._say(check.axes, f"require({self._value(check)})")
        for reduction in work.reduces:
            term, name = self._value(reduction.value, bare=True), self._new_name(reduction.op)
            self.loop.append(f"{name}.include({term})")
            self.lines.append(f"{name} = {reduction.op.capitalize()}()")
            self.known[reduction] = name
        for axes, line in [(store.axes, self._store(store)) for store in work.stores]:
            self._say(axes, line)
        if self.loop:
            self.lines += [_loop_header(self.kernel.reduction_axes), *("    " + line for line in self.loop)]
            self.loop = []
            self.known = {value: text for value, text in self.known.items() if self.inner.isdisjoint(value.axes)}

    def _store(self, store: ir.Store) -> str:
        condition = f"if {self._value(store.mask)}: " if store.mask else ""
        place = f"{store.buffer.name}[{self._index(store.index)}]"
        sign = {"sum": "+"}.get(store.reduction, store.reduction) * store.accumulate
        return f"{condition}{place} {sign}= {self._value(store.value, bare=True)}"

    def _say(self, axes: frozenset[ir.Axis], line: str) -> None:
        (self.lines if self.inner.isdisjoint(axes) else self.loop).append(line)

    def _new_name(self, stem: str) -> str:
        self.name_count += 1
        return f"{stem}{self.name_count}"

    def _value(self, root: ir.Value, bare: bool = False) -> str:
        for value in ir.all_values([root], self.known):
            text = self._expression(value)
            is_shared = self.uses[value] > 1 and isinstance(value, ir.Apply | ir.Load)
            is_overwritten = isinstance(value, ir.Load) and value.buffer in self.written and len(self.written) > 1
            if is_shared or is_overwritten or len(text) > _LONGEST_EXPRESSION:
                name = self._new_name("t")
                self._say(value.axes, f"{name} = {_bare(value, text)}")
                text = name
            self.known[value] = text
        return _bare(root, self.known[root]) if bare else self.known[root]

    def _expression(self, value: ir.Value) -> str:
        args = [self.known[operand] for operand in value.operands]
        match value:
            case ir.Constant():
                return f"{value.value:.7g}" if isinstance(value.value, float) else str(value.value)
            case ir.FloatInput():
                return str(value.symbol)
            case ir.Position():
                return f"({self._index(value.index)})" if len(value.index.terms) > 1 else self._index(value.index)
            case ir.Load():
                read = f"{value.buffer.name}[{self._index(value.index)}]"
                return f"({read} if {self.known[value.mask]} else 0)" if value.mask else read
            case ir.Product():
                return f"product[{value.row.name}, {value.column.name}]"
            case ir.Apply(op="cast"):
                return f"{str(value.dtype).removeprefix('torch.')}({args[0]})"
            case ir.Apply() if value.op in _INFIX:
                return f"({args[0]} {_INFIX[value.op]} {args[1]})"
        assert isinstance(value, ir.Apply)
        return f"{value.op}({', '.join(_bare(operand, arg) for operand, arg in zip(value.operands, args))})"

    def _index(self, index: ir.Index) -> str:
        factor = lambda size: "" if size == 1 else f"({size})*" if " " in str(size) else f"{size}*"
        terms = [factor(coefficient) + self._atom(atom) for atom, coefficient in index.terms]
        return " + ".join(terms + [str(index.offset)] * (index.offset != 0 or not terms)).replace("+ -", "- ")

    def _atom(self, atom: ir.Atom) -> str:
        if isinstance(atom, ir.Axis):
            return atom.name
        if isinstance(atom, ir.Lookup):
            return self._value(atom.value)
        return f"(({self._index(atom.index)}) {'//' if isinstance(atom, ir.Quotient) else '%'} ({atom.divisor}))"


def _bare(value: ir.Value, text: str) -> str:
    return text[1:-1] if isinstance(value, ir.Apply) and value.op in _INFIX and text.startswith("(") else text
