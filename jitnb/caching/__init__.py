"""Keeps compiled graphs on disk, so that a new process need only capture them.

    CapturedGraph --key--> the partitioned graph --its hash and a contract--> the snapshot of each compiled graph

`graphs.py` has the steps in order, and docs/internals/cache.md explains them.
"""

from jitnb.caching.graphs import compile_cached, is_cacheable

__all__ = ["compile_cached", "is_cacheable"]
