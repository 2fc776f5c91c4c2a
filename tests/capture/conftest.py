import pytest
import torch

from tests.capture.harness import Capture


@pytest.fixture
def capture():
    torch.manual_seed(0)
    return Capture()
