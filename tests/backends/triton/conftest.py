import pytest
import torch


@pytest.fixture
def gpu(monkeypatch, tmp_path_factory):
    """A `SimulatedGpu` for CPU tensors; or None where there is a real GPU, which the test then uses."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return None
    from tests.backends.triton.simulated_gpu import SimulatedGpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    return SimulatedGpu(monkeypatch)


@pytest.fixture
def simulated(gpu):
    """For a test that counts calls of the driver, or fails an assertion, which is fatal on a real GPU."""
    return gpu or pytest.skip("this needs the simulated driver")
