"""Only `torch_private.py` touches a private name of torch."""

import ast
import re
from pathlib import Path

import jitnb

PACKAGE = Path(jitnb.__file__).parent
HOME = PACKAGE / "torch_private.py"
# Those of namedtuple, enum, sys, ctypes, pickle, IPython and Triton.
OF_OTHER_LIBRARIES = set(
    """_replace _asdict _fields _make _name_ _member_map_ _getframe _fields_ _NamedFuncPointer _Pickler
    _repr_mimebundle_ _patch_lang""".split()  # noqa: SIM905
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined(tree):
    """The functions and classes, the variables of modules and classes, and the attributes that are set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.Module | ast.ClassDef):
            for line in node.body:
                yield from (getattr(each, "id", "") for each in getattr(line, "targets", [getattr(line, "target", 0)]))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def offences(tree, ours):
    """`ours` are the names that the package itself defines. An ATen operator's name is in its schema, and is fine."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_ours = owner in ("self", "cls") or node.attr in ours or node.attr.startswith("_jitnb")
            if not (is_ours or owner.endswith("aten") or node.attr in OF_OTHER_LIBRARIES):
                yield f"{owner}.{node.attr}"
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            yield from (path for path in paths if path.startswith("torch.") and any(map(is_private, path.split("."))))


def test_no_other_file_touches_a_private_name():
    others = set(PACKAGE.rglob("*.py")) - {HOME, PACKAGE / "torch_symbolic.py", PACKAGE / "fixed_sizes.py"}
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in others}
    torchs = set(re.findall(r'"(_[a-z_]+)"', HOME.read_text(encoding="utf-8")))  # even if a class of ours has one too
    ours = {name for tree in trees.values() for name in names_defined(tree)} - torchs
    found = [f"{path.relative_to(PACKAGE)}: {each}" for path, tree in trees.items() for each in offences(tree, ours)]
    assert not found


def test_the_scan_finds_attributes_and_imports():
    tree = ast.parse("from torch._C import Foo\nimport torch._ops\nx._version, self._a, y._mine, aten._to_copy")
    assert list(offences(tree, {"_mine"})) == ["torch._C.Foo", "torch._ops", "x._version"]
