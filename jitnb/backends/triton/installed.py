"""Whether Triton is installed."""

import importlib.util
import sys


def unavailable_reason() -> str | None:
    """Why Triton cannot be used here, if it cannot. This does not import it, which is slow."""
    if sys.modules.get("triton") is not None or importlib.util.find_spec("triton") is not None:
        return None
    return "Triton is not installed; on Linux, `pip install triton` adds it"
