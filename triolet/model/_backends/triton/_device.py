"""Streams, graphs and pinned memory. Under Triton's interpreter the CPU stands in for them."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet.model._backends._pool import round_up

_ALIGNMENT = 16  # Triton would compile a kernel again for a pointer with less.


def wait(device: torch.device) -> None:
    """Return once the device has done all that this thread has queued."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def waiting_on_error(device: torch.device) -> Iterator[None]:
    """A failed step's blocks are reused at once, so it must leave no kernel running."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Or the error would keep their tensors.
        wait(device)
        raise


class Graphs:
    """Keeps recordings of work. They share their temporary memory, so they are dropped together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replays: dict[int | str, Callable[[], None]] = {}
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, key: int | str, work: Callable[[], None]) -> None:
        if self._device.type != "cuda":
            self._replays[key] = work  # Like a graph, it is bound to the addresses of its inputs.
            return
        if not self._replays:  # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        wait(self._device)
        with torch.cuda.stream(self._stream), waiting_on_error(self._device):
            work()  # Compiling, and making a stream's cuBLAS workspace, can't be recorded.
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                work()
        self._replays[key] = graph.replay

    def replay(self, key: int | str) -> None:
        self._replays[key]()

    def clear(self) -> None:
        self._replays.clear()


class Staging:
    """Pairs a pinned buffer with a twin on the device. Wait for the device between two uses."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._twin = torch.zeros(size, dtype=torch.uint8, device=device)
        self._bytes = self._host.numpy()

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Queue one copy of all the arrays, and return them flat.

        If they fit the buffer, each one's address depends only on the sizes of those before it.
        """
        sizes = [round_up(array.nbytes, _ALIGNMENT) for array in arrays]
        *starts, end = itertools.accumulate(sizes, initial=0)
        sources = [torch.from_numpy(array.reshape(-1)) for array in arrays]
        if end > len(self._bytes):
            return [source.to(self._twin.device) for source in sources]
        tensors = []
        for start, array, source in zip(starts, arrays, sources, strict=True):
            self._bytes[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
            tensors.append(self._twin[start : start + array.nbytes].view(source.dtype))
        self._twin[:end].copy_(self._host[:end], non_blocking=True)
        return tensors

    def download(self, tensor: Tensor) -> NDArray[np.int32]:
        """Wait for a flat tensor. The result is a view of the buffer."""
        self._host[: tensor.nbytes].view(torch.int32).copy_(tensor, non_blocking=True)
        wait(self._twin.device)
        return self._bytes[: tensor.nbytes].view(np.int32)

    def close(self) -> None:
        self._host = self._twin = torch.empty(0, dtype=torch.uint8)
        self._bytes = self._host.numpy()
