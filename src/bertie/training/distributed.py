"""A group of processes under `torchrun`, over gloo or NCCL."""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

# Its functions hold the default group as a default argument. Imported once there is a group, as
# DistributedDataParallel would, it keeps gloo's threads alive until they abort Python's exit.
import torch.distributed.nn.functional
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from bertie.errors import BertieError, DivergedError, InputError, NotFiniteError, TrainingError
from bertie.group import Group, Result
from bertie.nn.device import pick_device
from bertie.notes import logger

# The others wait while the main process prepares a corpus or writes a checkpoint.
_PATIENCE = timedelta(hours=2)
# What the others raise in their turn, so that all take the same way out.
_SHARED_ERRORS = (NotFiniteError, DivergedError, InputError, TrainingError, BertieError)


class TorchGroup(Group):
    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._device = device
        # Small messages go over gloo even beside NCCL, so that they never wait for a GPU.
        is_gloo = distributed.get_backend() == "gloo"
        self._host = None if is_gloo else distributed.new_group(backend="gloo", timeout=_PATIENCE)
        # Only the host on which a worker failed counts the restart.
        self.restarted = any(self.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))

    def device_name(self, wanted: str) -> str:
        return str(self._device)

    def wrap(self, network: Any) -> Any:
        return DistributedDataParallel(network)

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._host)
        return totals.tolist()

    def gather(self, value: Result) -> list[Result]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._host)
        return values

    def on_main(self, work: Callable[[], Result]) -> Result:
        work_here: Callable[[], Any] = work if self.is_main else lambda: None
        return self.from_each(work_here)[0]

    def from_each(self, work: Callable[[], Result]) -> list[Result]:
        try:
            result = work()
        except BertieError as error:
            self.gather((None, next(kind for kind in _SHARED_ERRORS if isinstance(error, kind))))
            raise
        outcomes: list[tuple[Any, Any]] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                who = f"Process {rank}" if rank else "The main process"
                raise failure(f"{who} has stopped. Its own output says why.")
        return [result for result, _ in outcomes]

    def close(self) -> None:
        if self._host is not None:
            distributed.destroy_process_group(self._host)
            self._host = None


@contextmanager
def torch_group(device_name: str) -> Iterator[TorchGroup]:
    device = pick_device(device_name)
    if device.type == "cuda":
        index = os.environ.get("LOCAL_RANK", "0") if device.index is None else device.index
        device = pick_device(f"cuda:{index}")
        torch.cuda.set_device(device)
    elif device.type == "mps":
        raise InputError("MPS cannot train in several processes. Use --device=cpu, or one process.")
    is_ours = not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
        )
    level = logger.level
    try:
        group = TorchGroup(device)
        logger.setLevel(level if group.is_main else logging.ERROR)
        yield group
        group.close()
    finally:
        logger.setLevel(level)
    if is_ours:
        gc.collect()  # a wrapped network holds the group too, and lies in a cycle
        distributed.destroy_process_group()
