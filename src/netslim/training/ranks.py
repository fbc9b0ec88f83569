"""The processes of a `torchrun` job. Without one there is a single rank, and nothing is exchanged."""

import atexit
import dataclasses
import os
from typing import Any

import torch
from torch import distributed, nn


@dataclasses.dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def largest(self, values: list[float], device: torch.device) -> list[float]:
        """The largest of each value over the ranks, so that all of them decide alike."""
        if self.count == 1:
            return values
        shared = torch.tensor(values, dtype=torch.float64, device=device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()

    def align(self, model: nn.Module) -> None:
        """Give every rank the first one's buffers: each keeps batch statistics of its own share."""
        for buffer in filter(torch.is_floating_point, model.buffers() if self.count > 1 else ()):
            shared = buffer.contiguous()
            distributed.broadcast(shared, 0)
            buffer.copy_(shared)


def join(device: torch.device) -> Ranks:
    """This process's place in the job. Starts the process group unless the script has done so."""
    if not _grouped():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
            return Ranks()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: distributed.destroy_process_group() if _grouped() else None)
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def is_writer() -> bool:
    """Whether this is the one process of the job that writes files and prints results."""
    return (distributed.get_rank() if _grouped() else int(os.environ.get("RANK", 0))) == 0


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside a parallel wrapper, since the loop brings its own."""
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _grouped() -> bool:
    return distributed.is_available() and distributed.is_initialized()
