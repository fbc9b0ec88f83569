"""The random generators that a model or a data set may draw from: torch's, NumPy's and Python's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive(*keys: int) -> int:
    """A seed for one purpose, unrelated to that of any other keys."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def random_state(device: torch.device) -> dict[str, Any]:
    """As tensors and plain values, which a checkpoint can hold without pickled code."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "device": {device.type: torch.get_device_module(device).get_rng_state(device)}
        if device.type != "cpu"
        else {},
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type in state["device"]:
        torch.get_device_module(device).set_rng_state(state["device"][device.type], device)


@contextlib.contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every generator and keep cuDNN to repeatable kernels. The caller's state is back afterwards."""
    state, cudnn = random_state(device), torch.backends.cudnn
    flags = cudnn.deterministic, cudnn.benchmark
    try:
        seed_all(seed, device)
        cudnn.deterministic, cudnn.benchmark = True, False
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = flags
        set_random_state(state, device)
