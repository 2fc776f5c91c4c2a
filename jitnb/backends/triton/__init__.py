"""The loop IR on a GPU. Importing this package does not import Triton.

kernel --tiling--> layout and blocks --emit--> Triton text --devices--> a GPU, or Triton's interpreter
                                                           --offline--> PTX and cubins, with no GPU
"""

from typing import Any

from jitnb.backends.triton.installed import unavailable_reason
from jitnb.loading import load

__all__ = ["TritonTarget", "listings", "obstacle_on", "unavailable_reason"]
_HOMES = {"TritonTarget": "target", "listings": "offline", "obstacle_on": "devices"}


def __getattr__(name: str) -> Any:
    # On first use, which on a CPU may never come.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(load(f"{__name__}.{_HOMES[name]}"), name)
