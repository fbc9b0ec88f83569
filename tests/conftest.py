import random

import numpy as np
import pytest
import torch

import netslim  # noqa: F401  (turns telemetry off before a test imports a runtime)

# Test files run in parallel, one to a core.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
