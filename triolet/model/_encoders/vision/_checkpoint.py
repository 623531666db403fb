"""Opens and loads a tower. No code of a checkpoint is ever run."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from triolet._errors import StartupError
from triolet._protocol import Vision
from triolet._system._memory import trim_heap
from triolet._units import MIB
from triolet.model._backends._choice import choose
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._provider import CUDA_BYTES
from triolet.model._encoders._crew import Crew
from triolet.model._encoders._matrices import Arithmetic, fastest_host_type, settle_kernels
from triolet.model._encoders._pauses import pausing_with
from triolet.model._encoders.vision._files import DECODER_IDENTITY
from triolet.model._encoders.vision._resizing import Size, resize
from triolet.model._encoders.vision._vision import (
    LoadedVision,
    count_chore_bytes,
    count_image_bytes,
)
from triolet.model._encoders.vision.towers import _weights
from triolet.model._encoders.vision.towers._attention import estimate_kernel_bytes
from triolet.model._encoders.vision.towers._family import Family, Pixels
from triolet.model._encoders.vision.towers._idefics3 import Idefics3
from triolet.model._encoders.vision.towers._qwen import Qwen
from triolet.model._encoders.vision.towers._tower import Tower
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._library import CANNOT_BE_BUILT, RefusedModelError, calling_library

_logger = logging.getLogger("triolet")

_REVISION = 1  # Raise it for a change in preprocessing or arithmetic that the sample doesn't show.
_WARM_UP_BYTES = 64 * MIB  # The libraries' code, and what they keep for themselves.


class TowerCheckpoint:
    """A tower whose files have been checked, but whose weights have not been read.

    Attributes:
        weight_bytes: What its weights take of main memory.
        device_bytes: What they and its passes take of a GPU's memory.
        placeholder: What the model's chat template writes for one image.
    """

    def __init__(
        self, checkpoint: Checkpoint, settings: Any, asked: Compute, max_image_tokens: int
    ) -> None:
        self._source, self._settings = checkpoint.source, settings
        self._num_threads = asked.num_threads
        self._arithmetic = arithmetic = _choose_arithmetic(checkpoint, asked)
        with _blaming(f"{CANNOT_BE_BUILT} and preprocessor_config.json"):
            self._family = family = _open_family(checkpoint, settings, max_image_tokens)
            skeleton = family.build()
            self.tower = Tower(family, skeleton, arithmetic)
            _weights.check_weights(skeleton, self._source)
        sizes = _weights.count_weight_bytes(skeleton, arithmetic)
        # A matrix is read and then packed. One of integers is read as floats, and rounded first.
        self._loading_bytes = max(sizes) * (1 if arithmetic.dtype.is_floating_point else 3)
        # Twice a pass, since PyTorch's allocator on a GPU keeps pieces that it can't use again.
        self._room_bytes = 2 * self.tower.network_bytes(self.tower.max_tokens)
        self.weight_bytes = sum(sizes) if arithmetic.is_on_host else 0
        self.device_bytes = 0 if arithmetic.is_on_host else sum(sizes) + self._room_bytes
        self.chore_bytes = count_chore_bytes(family.shape)
        self.image_bytes = count_image_bytes(family.shape)
        self.image_token, self.placeholder = family.image_token, family.placeholder

    def estimate_bytes(self) -> int:
        """Return how far `load` will raise the process's resident memory, apart from passes."""
        library = _WARM_UP_BYTES if self._arithmetic.is_on_host else CUDA_BYTES
        library += estimate_kernel_bytes(self._arithmetic)
        return self.weight_bytes + self._loading_bytes + library

    def load(self, check_cancelled: Callable[[], None]) -> Vision:
        """Read the weights, and run a first pass. Call it on the model's thread."""
        arithmetic = self._arithmetic
        torch.set_num_threads(self._num_threads)
        try:
            arithmetic.crew.start()
            self._attach_weights(check_cancelled)
            identity = self._identify(check_cancelled)
            if not arithmetic.is_on_host:
                self.tower.hold_room(self._room_bytes)
        except torch.OutOfMemoryError:
            raise StartupError(
                "there is too little GPU memory for the vision tower; free some, or lower "
                "--max-image-tokens, which at 0 serves only text"
            ) from None
        trim_heap()
        message = "loaded the vision tower: %s, images of up to %d tokens"
        _logger.info(message, arithmetic, self._family.shape.max_image_tokens)
        return LoadedVision(self._family, self.tower, identity)

    def close(self) -> None:
        self.tower.close()
        self._arithmetic.crew.close()

    def _attach_weights(self, check_cancelled: Callable[[], None]) -> None:
        network = self._family.build()
        _weights.load_weights(network, self._source, self._arithmetic, check_cancelled)
        self._family.adapt(network, self._arithmetic)
        with pausing_with(check_cancelled):
            settle_kernels(network, self._arithmetic)
        self.tower.attach(network)

    def _identify(self, check_cancelled: Callable[[], None]) -> bytes:
        """The embeddings of a fixed image show how this machine and these libraries round."""
        shape = self._family.shape
        colours = (np.arange(37 * 41 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 41, 3)
        side, method = shape.sample_side * shape.token_side, self._family.processor.resample
        with _blaming("a trial of it fails"):
            image = resize(Image.fromarray(colours), Size(side, side), method, check_cancelled)
            sample = Pixels(np.asarray(image), shape.sample_side**2)
            (embeddings,) = self.tower.encode([sample], check_cancelled)
        facts = [_REVISION, DECODER_IDENTITY, self._settings, str(self._arithmetic.dtype)]
        written = json.dumps(facts, sort_keys=True).encode()
        return hashlib.sha256(written + embeddings.tobytes()).digest()


def _choose_arithmetic(checkpoint: Checkpoint, asked: Compute) -> Arithmetic:
    compute = choose(asked, has_family=checkpoint.has_family)
    device = torch.device(compute.device)
    if device.type != "cpu":
        return Arithmetic(device, getattr(torch, compute.dtype), Crew(1), 2048, may_round=False)
    # The results of so few rows stay within a core's cache, and below the megabyte from which the
    # allocator asks the system for fresh pages. A tile must also have a piece for each thread.
    rows, may_round = 128 if compute.num_threads <= 8 else 64, compute.dtype != "float32"
    dtype = fastest_host_type(with_integers=True) if may_round else torch.float32
    return Arithmetic(device, dtype, Crew(compute.num_threads), rows, may_round)


def _open_family(checkpoint: Checkpoint, settings: Any, max_image_tokens: int) -> Family:
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.folder, trust_remote_code=False, local_files_only=True
    )
    # A config may name an attention that is code from the hub, or ask for each layer's output.
    config.vision_config._attn_implementation = "sdpa"
    config.vision_config.update({"output_hidden_states": False, "return_dict": True})
    if not settings.get("do_resize", True):
        raise ValueError("do_resize is false, so nothing would bound the size of an image")
    if config.model_type.startswith("qwen"):
        return Qwen(config, settings, max_image_tokens)
    return Idefics3(config, settings, checkpoint.folder, max_image_tokens)


@contextmanager
def _blaming(cause: str) -> Iterator[None]:
    try:
        with calling_library(cause):
            yield
    except RefusedModelError as error:
        raise StartupError(
            f"can't use the model's vision tower: {error.explained}; restore the model's own "
            "files, or serve only text with --max-image-tokens 0"
        ) from None
