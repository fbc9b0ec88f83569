import numpy as np
import pytest
import torch

from netslim.data.events_source import Events, pack
from netslim.events import EventSSM


@pytest.fixture
def batch():
    """Makes a packed batch of random samples with these lengths. Many of their events are simultaneous."""

    def make(*lengths, channels=12, seed=0):
        random = np.random.default_rng(seed)
        times = [np.cumsum(random.integers(0, 3000, n) * (random.random(n) < 0.7)) + 50 for n in lengths]
        return pack([Events(t, random.integers(channels, size=len(t), dtype=np.int32)) for t in times])

    return make


@pytest.fixture
def small():
    """Makes a small model in eval mode. Its weights are all disturbed, since the initial ones hide errors."""

    def make(**settings):
        sizes = {"classes": 3, "channels": 12, "width": 16, "states": 8, "layers": 2, "stride": 3}
        model = EventSSM(**sizes | settings).eval()
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                tensor += torch.rand_like(tensor) if "variance" in name else torch.randn_like(tensor) * 0.1
        return model

    return make
