"""The loop IR on a GPU. Importing this package does not import Triton.

kernel --tiling--> layout and blocks --emit--> Triton text --devices--> a GPU, or Triton's interpreter
                                                           --offline--> PTX and cubins, with no GPU
"""

from jitnb.backends.triton.devices import obstacle_on
from jitnb.backends.triton.offline import listings, unavailable_reason
from jitnb.backends.triton.target import TritonTarget

__all__ = ["TritonTarget", "listings", "obstacle_on", "unavailable_reason"]
