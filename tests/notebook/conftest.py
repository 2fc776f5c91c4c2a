import pytest

from tests.notebook.kernel import Kernel


@pytest.fixture(scope="session")
def shared_kernel():
    kernel = Kernel()
    yield kernel
    kernel.stop()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.restart_namespace()
    return shared_kernel
