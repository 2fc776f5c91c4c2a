"""Imports jitnb's larger parts, each when it is first needed, and as quickly as can be.

A graph that is found on disk needs neither the lowering rules nor the code generator, so those are loaded later, if
at all. By then `pip` may have replaced the files, which is why the source's hash is taken at the start.
"""

from __future__ import annotations

import dataclasses
import hashlib
import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CodeType
from typing import Any

from jitnb import __version__
from jitnb.collector import new_objects_born_old
from jitnb.disk import DiskCache
from jitnb.errors import Unsupported
from jitnb.frame_stack import call_with_room
from jitnb.options import cache_directory


def hash_of_source(root: str = os.path.dirname(__file__)) -> str:
    digest = hashlib.sha256(__version__.encode())
    for folder, below, names in os.walk(root):
        below[:] = sorted(set(below) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()[:40]


SOURCE_HASH = hash_of_source()


def load(module: str) -> Any:
    """Import one of jitnb's modules."""
    if module in sys.modules:
        return import_module(module)  # which waits, if another thread is not through with it
    with new_objects_born_old(), _methods_from_disk(module):
        return call_with_room(import_module, module)


def load_for_compile(module: str) -> Any:
    """Import more of the compiler, unless that would mix two versions of it."""
    if module not in sys.modules and hash_of_source() != SOURCE_HASH:
        raise Unsupported("jitnb's files have changed since it was imported: restart Python to use the new ones")
    return load(module)


@contextmanager
def _methods_from_disk(module: str) -> Iterator[None]:
    """`dataclasses` writes each method as text and has Python compile that, which is a quarter of our import's time.

    Python keeps no bytecode for such text, so we do.
    """
    scope = vars(dataclasses)
    if "exec" in scope:  # another thread is loading
        yield
        return
    disk = DiskCache(cache_directory() / "python")
    key = hashlib.sha256(f"{SOURCE_HASH} {sys.version} {sys.flags.optimize} {module}".encode()).hexdigest()[:40]
    stored = disk.read(key)
    known: dict[str, CodeType] = marshal.loads(stored) if stored else {}
    count = len(known)

    def run(text: str, globals: Any = None, *rest: Any) -> None:
        codes = known if globals and globals.get("__name__", "").startswith("jitnb.") else {}
        if text not in codes:  # `exec` would compile it with this file's `from __future__` import
            codes[text] = compile(text, "<string>", "exec", dont_inherit=True)
        exec(codes[text], globals, *rest)

    try:
        scope["exec"] = run
        yield
    finally:
        scope.pop("exec", None)
    if len(known) > count:
        disk.write(key, marshal.dumps(known))
