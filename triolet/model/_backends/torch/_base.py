"""What the back ends that compute with PyTorch share: a device, its memory and a sampler."""

from __future__ import annotations

import abc
import contextlib
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor

from triolet._protocol import BrokenModelError
from triolet.model._backends._backend import LOGITS_MULTIPLE, MAX_STEP_DRAWS, MAX_STEP_TOKENS, Pool
from triolet.model._backends._pool import HostPool, round_up
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._device_memory import DeviceBudget, DevicePool, too_little_memory
from triolet.model._sampling._host import HostSampler

_LIBRARY_BYTES = 96 << 20  # What the allocator and the BLAS library keep for themselves.


class DeviceBackend(abc.ABC):
    """The part of a back end that knows nothing of the model. Its logits go to main memory."""

    name: str
    block_bytes: int
    max_step_tokens, max_step_draws = MAX_STEP_TOKENS, MAX_STEP_DRAWS

    def __init__(self, vocab_size: int, compute: Compute) -> None:
        self.description = f"{self.name} back end, {compute.dtype}, {compute.device}"
        self.sampler = HostSampler(vocab_size)
        self.device = torch.device("cuda:0" if compute.device == "cuda" else compute.device)
        self.dtype: torch.dtype = getattr(torch, compute.dtype)
        torch.set_num_threads(compute.num_threads)
        width = round_up(vocab_size, LOGITS_MULTIPLE)
        self._logits = torch.ones(MAX_STEP_DRAWS, width, device="cpu", dtype=torch.float32)
        self.budget: DeviceBudget | None = None
        if self.device.type == "cuda":
            self.budget = DeviceBudget(self.device, compute.gpu_memory_budget)

    @abc.abstractmethod
    def _temporary_bytes(self) -> int:
        """Return a bound on the tensors that are alive at once in a step."""

    @abc.abstractmethod
    def _drop_weights(self) -> None:
        """Free as many of the weights as have been loaded."""

    @abc.abstractmethod
    def _use_pool(self, blocks: Tensor) -> None:
        """Have later steps use these ``[blocks, bytes]``, and let go of any earlier ones."""

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Give the device's memory back if loading fails, or leaves no room for a step."""
        try:
            yield
            if self.budget is not None:  # Or a first step would run out, with a less helpful error.
                self.budget.count_blocks(1, self._temporary_bytes())
        except BaseException as error:
            self._drop_weights()
            if self.budget is not None:
                traceback.clear_frames(error.__traceback__)  # They hold what has been loaded.
                self.budget.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise too_little_memory("the model") from None
            raise

    @property
    def transient_bytes(self) -> int:
        return _LIBRARY_BYTES + (self._temporary_bytes() if self.device.type == "cpu" else 0)

    @property
    def max_blocks(self) -> int | None:
        if self.budget is None:
            return None
        return self.budget.count_blocks(self.block_bytes, self._temporary_bytes())

    def allocate(self, num_blocks: int) -> Pool:
        pool: HostPool | DevicePool
        if self.device.type == "cpu":
            pool = HostPool(num_blocks, self.block_bytes)
        else:
            pool = DevicePool(num_blocks, self.block_bytes, self.device)
        self._use_pool(torch.as_tensor(pool.blocks))
        return pool

    def check_usable(self) -> None:
        """After some errors, such as an illegal address, CUDA refuses all work from the process."""
        with contextlib.suppress(RuntimeError):  # Other errors are reported once, and then gone.
            self._wait()
        try:
            self._wait()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise BrokenModelError(f"{self.device} refuses all work ({cause})") from error

    def close(self) -> None:
        self._drop_weights()
        self._logits = torch.empty(0)
        self._use_pool(torch.empty(0, self.block_bytes, dtype=torch.uint8))
        if self.budget is not None:
            self.budget.close()

    def _wait(self) -> None:
        """Only once the device has finished may the step's blocks go to someone else."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
