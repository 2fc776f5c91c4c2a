"""Whether Triton can be used here. It is found without being imported, which takes a while."""

from __future__ import annotations

import importlib.util
import sys


def unavailable_reason() -> str | None:
    if sys.modules.get("triton") is not None or importlib.util.find_spec("triton") is not None:
        return None
    return "Triton is not installed; on Linux, `pip install triton` adds it"
