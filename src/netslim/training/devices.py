"""Choosing the device that a model runs on, and lending the model to it."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from netslim.calls import floats_of
from netslim.errors import NetslimError, brief

Device = str | torch.device | None


def pick_device(device: Device = None) -> torch.device:
    """The named device; by default CUDA, then MPS, then the CPU. Each `torchrun` rank gets its own GPU."""
    if device in (None, "auto"):
        mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ  # it has no collectives
        device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        chosen = torch.device(device)
        if chosen == torch.device("cuda"):
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))
        return torch.empty(0, device=chosen).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise NetslimError(
            f'Cannot use device={device!r}: {brief(error)}. Leave it out, or pass "cpu", "cuda" or "mps".'
        ) from error


def first_float(model: object) -> Tensor:
    """A tensor with the device and precision of the model's inputs."""
    return next(floats_of(model), torch.empty(0))


@contextlib.contextmanager
def placed(model: object, device: torch.device | None, widen: bool = False) -> Iterator[None]:
    """Lend the model to `device`. With `widen`, 16-bit weights become float32, or small updates vanish."""
    if not isinstance(model, nn.Module):
        yield
        return
    home = first_float(model).device
    dtypes = {name: tensor.dtype for name, tensor in _held(model).items()} if widen else {}
    narrow = {name: dtype for name, dtype in dtypes.items() if dtype in (torch.float16, torch.bfloat16)}
    moves = device not in (None, home)
    try:
        _cast(model, dict.fromkeys(narrow, torch.float32))
        if moves:
            model.to(device)
        yield
    finally:
        if moves:
            model.to(home)
        if narrow:  # tensors that were added meanwhile, such as masks, follow the rest
            dtypes = dict.fromkeys(_held(model), next(iter(narrow.values()))) | dtypes
            _cast(model, dtypes)
        refresh_masked(model)


def refresh_masked(model: nn.Module) -> None:
    """Torch's masks recompute `weight` only in a forward pass, and with a graph that `deepcopy` refuses."""
    with torch.no_grad():
        for layer in model.modules():
            for hook in layer._forward_pre_hooks.values():
                if isinstance(hook, prune.BasePruningMethod):
                    hook(layer, ())


def _held(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _cast(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    for name, tensor in _held(model).items() if dtypes else ():
        if name in dtypes and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtypes[name])
