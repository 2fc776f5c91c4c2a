"""Which of PyTorch's names a recorded call goes through, so that a patch of one of them is noticed.

The interpreter guards the names that the user's code reads. But `F.relu` is recorded whole and calls `torch.relu`,
and `x + y` calls `Tensor.__add__`. Those names are found here, from the bytecode of the function that is recorded.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence

import torch

from jitnb.recording import rules
from jitnb.recording.refusal import Refusal

Name = tuple[object, str]  # a module or class, and one of its attributes

_INFIX = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "@": "matmul", "**": "pow"}
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Patches:
    def __init__(self) -> None:
        self.assumed: dict[Name, object] = {}  # what each name stood for, to be guarded
        self._unpatched: set[Callable[..., object]] = set()

    def assume(self, owner: object, attribute: str) -> object:
        return self.assumed.setdefault((owner, attribute), getattr(owner, attribute))

    def check_call(self, function: Callable[..., object], classes: Sequence[type]) -> None:
        """Refuse a call that would run the user's code, which must be traced or run to have its effect.

        `classes` are those of the real arguments.
        """
        if getattr(function, "__module__", "") in ("_operator", "builtins"):
            self._check_names(_special_methods(function.__name__.strip("_"), classes))
        elif rules.is_patched_over(function):
            raise Refusal("native_call", rules.display_name(function))
        else:
            self._check_body(function)

    def _check_body(self, function: object) -> None:
        if type(function) is not types.FunctionType or function in self._unpatched:
            return
        self._unpatched.add(function)  # already, since functions may call each other
        try:
            self._check_names(_names_read(function.__code__, function.__globals__.get("__name__", "")))
            for cell in function.__closure__ or ():  # the pooling functions choose between two others
                self._check_body(cell.cell_contents)
        except Refusal:
            self._unpatched.clear()
            raise

    def _check_names(self, names: list[Name]) -> None:
        for owner, attribute in names:
            is_public = not attribute.startswith("_") or attribute.endswith("__")
            value = self.assume(owner, attribute) if is_public else getattr(owner, attribute)
            if not rules.is_torchs_own(value):
                raise Refusal("native_call", f"{attribute} is replaced")
            self._check_body(value)


def _special_methods(name: str, classes: Sequence[type]) -> list[Name]:
    """What Python may call for an operator or a builtin, such as `operator.mul` or `abs`."""
    methods = f"__{name}__", f"__{_REFLECTED.get(name) or 'r' + name.removeprefix('i')}__"
    names = [(cls, method) for cls, method in zip(classes, methods) if issubclass(cls, torch.Tensor)]
    if len(names) == 2 and classes[0] is classes[1]:
        del names[1]  # the reflected method comes first only if it is a subclass's
    return [name for name in names if hasattr(*name)]


@functools.cache
def _names_read(code: types.CodeType, module: str) -> list[Name]:
    """On any path through the code. An attribute of a local variable counts if `Tensor` has such a method."""
    names = [name for name in _attributes_loaded(code, sys.modules.get(module)) if _is_operator(*name)]
    return list(dict.fromkeys(names))


def _attributes_loaded(code: types.CodeType, home: object) -> Iterator[Name]:
    owner: object = torch.Tensor
    for step in dis.get_instructions(code):
        loaded = None
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            owner = home if step.opname == "LOAD_GLOBAL" else owner
            is_there = step.argval in (dir(owner) if owner is torch.Tensor else getattr(owner, "__dict__", ()))
            if is_there:
                loaded = getattr(owner, step.argval)
                yield owner, step.argval
        elif step.opname == "BINARY_OP" and step.argrepr in _INFIX:
            yield torch.Tensor, f"__{_INFIX[step.argrepr]}__"
        owner = loaded if isinstance(loaded, types.ModuleType) else torch.Tensor


def _is_operator(owner: object, attribute: str) -> bool:
    """Each name costs a guard on every call, so queries, classes and the override protocol are left out."""
    value = getattr(owner, attribute)
    if not callable(value) or isinstance(value, type) or "torch_function" in attribute:
        return False
    if owner is torch.Tensor:
        return not any(value is query for query in rules.QUERIES)
    return getattr(owner, "__name__", "") in rules.OPERATOR_MODULES
