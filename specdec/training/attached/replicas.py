"""Data parallelism under torchrun: each process has a copy of the network, and its own batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from specdec.errors import failing_as
from specdec.resuming.parts import Shard


@contextmanager
def joined(shard: Shard, device: torch.device) -> Iterator[None]:
    """Within the block, the functions below reach the run's other processes, if it has any."""
    if shard.world_size == 1:
        yield
        return
    with failing_as("cannot reach torchrun's other processes", RuntimeError, ValueError):
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if _are_several() else ():
        distributed.broadcast(tensor, src=0)


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each float32 tensor by its sum over the processes, in one message."""
    if _are_several():
        distributed.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _are_several() -> bool:
    return distributed.is_available() and distributed.is_initialized()
