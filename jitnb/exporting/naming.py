"""Readable names for a graph's nodes: the user's arguments choose first, then the model's state, then operators."""

from __future__ import annotations

import builtins
import keyword
import re

PREFIXES = {
    "parameter": "p_",
    "buffer": "b_",
    "non_persistent_buffer": "b_",
    "constant": "c_",
    "size": "s_",
    "user": "",
}
_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), "self", "torch", "math", "operator", "device", "inf", "nan"])


class Names:
    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._highest: dict[str, int] = {}

    def new(self, path: str, prefix: str = "") -> str:
        """`batch["Img"][1]` becomes `batch_img_1`."""
        stem = prefix + "_".join(re.findall(r"[0-9a-z]+", path.removeprefix("self.").lower()))
        stem = name = stem if stem[:1].isalpha() else f"x_{stem}".rstrip("_")
        while name in self._taken:
            self._highest[stem] = self._highest.get(stem, 0) + 1
            name = f"{stem}_{self._highest[stem]}"
        self._taken.add(name)
        return name
