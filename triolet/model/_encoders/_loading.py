"""Opens and loads an embedding model or a rerank model. No code of a checkpoint is ever run."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers

from triolet._errors import StartupError
from triolet._protocol import TextEncoder
from triolet._units import MIB
from triolet.model._backends.transformers._weights import load_weights
from triolet.model._encoders import _bert
from triolet.model._encoders._crew import Crew
from triolet.model._encoders._matrices import Arithmetic, fastest_host_type, settle_kernels
from triolet.model._encoders._network import VALUE_BYTES, choose_attention
from triolet.model._encoders._pauses import pausing_with
from triolet.model._encoders._pipeline import Pipeline, read_pipeline
from triolet.model._encoders._splitter import Splitter
from triolet.model._encoders._text_network import BATCH_TOKENS, TextNetwork
from triolet.model._sources._files import ModelFiles, read_json
from triolet.model._sources._library import (
    CANNOT_BE_BUILT,
    PLAIN_CODE,
    RefusedModelError,
    calling_library,
    check_architecture,
)
from triolet.model._sources._location import locate
from triolet.model._sources._purpose import Purpose, find_purpose
from triolet.model._sources.safetensors._source import SafetensorsSource

_logger = logging.getLogger("triolet")

MAX_TOKENS = 8192  # Memory is set aside for the longest text, and grows with its square.
_WARM_UP_BYTES = 64 * MIB  # What the BLAS library keeps for itself.
_TOKENIZER_FILES = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# A config may ask for more output than we use, which would take memory.
_LEAN_OUTPUT = {
    "use_cache": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}


@attrs.frozen(kw_only=True, eq=False)
class EncoderCheckpoint:
    """A text encoder whose files have been checked, but whose weights have not been read."""

    name: str
    folder: Path
    purpose: Purpose
    network: TextNetwork
    arithmetic: Arithmetic
    _splitter: Splitter
    _skeleton: Any
    _files: Sequence[Path]
    _options: Mapping[str, object]  # For the library, as it builds the network.

    @property
    def weight_bytes(self) -> int:
        replaced = map(self._skeleton.get_submodule, _bert.find_matrices(self._skeleton))
        saved = (VALUE_BYTES - self.arithmetic.dtype.itemsize) * sum(map(_count_values, replaced))
        return VALUE_BYTES * _count_values(self._skeleton) - saved

    def estimate_bytes(self) -> int:
        """Return how far `load` will raise the process's resident memory, apart from passes."""
        return VALUE_BYTES * _count_values(self._skeleton) + _WARM_UP_BYTES

    def load(self, num_threads: int, check_cancelled: Callable[[], None]) -> TextEncoder:
        """Read the weights, and run a first pass. Closing `network` frees them again."""
        torch.set_num_threads(num_threads)
        skeleton, network = self._skeleton, self.network
        with _blaming(self.name, self.purpose):
            weights = load_weights(
                type(skeleton),
                skeleton.config,
                self._files,
                torch.device("cpu"),
                torch.float32,
                check_cancelled,
                **self._options,
            )
            _bert.replace_matrices(weights, self.arithmetic)
            with pausing_with(check_cancelled):
                settle_kernels(weights, self.arithmetic)
            network.attach(weights)
            sample = self._splitter.sample
            batch = [sample] * max(1, network.batch_tokens // len(sample))
            with calling_library("a trial of it fails"):
                dimensions = len(network.encode(batch, check_cancelled)[0])
        return TextEncoder(
            name=self.name, splitter=self._splitter, encoder=network, dimensions=dimensions
        )


def open_encoder(
    name: str,
    purpose: Purpose,
    max_context: int | None = None,
    revision: str | None = None,
    dtype: str = "auto",
) -> EncoderCheckpoint:
    """Open a folder or a model on the hub. Most refusals come before its weights are downloaded.

    Raises:
        StartupError: If it can't be found, is damaged, or needs what is not supported.
    """
    with _blaming(name, purpose):
        files = locate(name, revision)
        if isinstance(files, Path):
            raise StartupError("it must be a checkpoint in the safetensors format, and not GGUF")
        values = read_json(files.folder / "config.json")
        _check_purpose(purpose, find_purpose(files, values))
        check_architecture(values)
        with calling_library("its sentence-transformers files are wrong"):
            pipeline = read_pipeline(files, values, purpose)
        with calling_library(CANNOT_BE_BUILT):
            skeleton = _build_skeleton(files.folder, purpose)
            vocab_size = skeleton.get_input_embeddings().num_embeddings
        with calling_library("the library can't load its tokenizer"):
            tokenizer = _load_tokenizer(files)
            splitter = Splitter(tokenizer, pipeline, vocab_size, 2 if purpose == "rerank" else 1)
        with calling_library("its lengths or sizes are wrong"):
            max_tokens = _settle_length(pipeline, tokenizer, skeleton, max_context)
            network = TextNetwork(skeleton, pipeline, max_tokens)
        if max_tokens <= splitter.num_special:
            raise StartupError(f"a length of {max_tokens} tokens leaves no room for any text")
        source = SafetensorsSource(files, values)
    if "auto_map" in values:
        _logger.warning("%s names code of its own, but that of transformers is used instead", name)
    return EncoderCheckpoint(
        name=name,
        folder=files.folder,
        purpose=purpose,
        network=network,
        arithmetic=_choose_arithmetic(skeleton, purpose, dtype),
        splitter=splitter,
        skeleton=skeleton,
        files=source.files,
        options={"attn_implementation": choose_attention(skeleton)}
        | _without_absent_pooler(skeleton, source),
    )


def _choose_arithmetic(skeleton: Any, purpose: Purpose, asked: str) -> Arithmetic:
    """bfloat16 hardly turns an embedding, but could swap documents whose scores are close."""
    may_round = (
        purpose == "embedding" and asked != "float32" and bool(_bert.find_matrices(skeleton))
    )
    dtype = fastest_host_type() if may_round else torch.float32
    return Arithmetic(torch.device("cpu"), dtype, Crew(1), BATCH_TOKENS, may_round)


def _count_values(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@contextmanager
def _blaming(name: str, purpose: Purpose) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        cause = error.explained if isinstance(error, RefusedModelError) else error
        raise StartupError(f"can't use {name} as the {purpose} model: {cause}") from None


def _check_purpose(wanted: Purpose, declared: Purpose | None) -> None:
    if declared not in (None, wanted):
        raise StartupError(f"it is a model for --{declared}-model")
    if wanted == "rerank" and declared is None:
        raise StartupError(
            "it has no head that scores a pair of texts; choose a cross-encoder, whose "
            "architecture ends in ForSequenceClassification"
        )


def _build_skeleton(folder: Path, purpose: Purpose) -> Any:
    """Return the library's network, with weights that have shapes but take no memory."""
    config = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    config.update(_LEAN_OUTPUT)
    if getattr(config, "quantization_config", None):
        raise StartupError("the checkpoint is already quantized")
    maker: Any = transformers.AutoModel
    if purpose == "rerank":
        maker = transformers.AutoModelForSequenceClassification
        if config.num_labels != 1:
            raise StartupError(f"it gives {config.num_labels} scores for a pair, and not one")
    elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        maker = transformers.AutoModelForTextEncoding  # Of T5, this builds only the encoder.
    with torch.device("meta"):
        skeleton = maker.from_config(copy.deepcopy(config), trust_remote_code=False, **PLAIN_CODE)
    if skeleton.config.is_encoder_decoder:
        raise StartupError("it has both an encoder and a decoder, which is not supported")
    return skeleton


def _load_tokenizer(files: ModelFiles) -> Any:
    if not (files.fetch("tokenizer.json") or files.fetch("vocab.txt")):
        raise StartupError("it has neither a tokenizer.json nor a vocab.txt")
    for name in _TOKENIZER_FILES:
        files.fetch(name)
    return transformers.AutoTokenizer.from_pretrained(
        files.folder, trust_remote_code=False, local_files_only=True
    )


def _settle_length(pipeline: Pipeline, tokenizer: Any, skeleton: Any, asked: int | None) -> int:
    positions = getattr(skeleton.config, "max_position_embeddings", None) or MAX_TOKENS
    table = getattr(getattr(skeleton.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa's positions start after that of its padding.
    own = pipeline.max_tokens or tokenizer.model_max_length
    return int(min(own, positions, asked or MAX_TOKENS, MAX_TOKENS))


def _without_absent_pooler(skeleton: Any, source: SafetensorsSource) -> dict[str, object]:
    """BERT has a last layer that no embedding uses, and many checkpoints leave it out."""
    is_optional = "add_pooling_layer" in inspect.signature(type(skeleton)).parameters
    is_stored = any("pooler" in name for name in source.shapes)
    return {"add_pooling_layer": is_stored} if is_optional else {}
