import os
import tempfile

import pytest
from torch.distributions import Distribution

# A test of compiled code must fail when the compiler does, since running eagerly would pass it.
os.environ["JITNB_STRICT"] = "1"
os.environ["JITNB_RACE"] = "0"  # which kernels a test runs must not depend on the processor
os.environ.setdefault("JITNB_GRAPH_CACHE", "0")  # or a test that repeats another's graph would compile nothing
if "JITNB_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jitnb-tests-")
    os.environ["JITNB_CACHE_DIR"] = _cache.name

pytest_plugins = ["tests.witness"]


@pytest.fixture(autouse=True)
def distributions_validate_their_arguments():
    """The first use of torch.compile turns that off for the whole process."""
    Distribution.set_default_validate_args(True)
