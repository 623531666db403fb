"""Finds a checkpoint, and checks that its tensors are those that its config describes."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs

from triolet._checks import check_integer
from triolet._errors import StartupError
from triolet.model._sources._files import read_json, read_optional_json
from triolet.model._sources._location import locate
from triolet.model._sources._purpose import NotADecoderError, find_purpose
from triolet.model._sources._source import TensorSource, are_equal
from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._sources.safetensors._source import SafetensorsSource
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Attention
from triolet.model._spec.families import FAMILIES, describe

_logger = logging.getLogger("triolet")

# A model may lack any of these. If it has one, it is read here or in `_text/_loading.py`.
_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "adapter_config.json",
)
# It is no mistake that these go unused. They are for images, sound or guessing further tokens, or
# they are for rounding inputs, which we don't do, or they are computed from the config.
_NOT_NEEDED = re.compile(
    r"model\.(\w+_tower|visual|multi_modal_projector|embed_(vision|audio)|vision_embedder|mtp)\..*"
    r"|model\.(vision_model|connector)\..*"
    r"|.*((activation|input)_scale(_ub)?|rotary_emb\.inv_freq)"
)


class Outline(Protocol):
    """What is known of every model before it is loaded. An `Architecture` is one."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""


@attrs.frozen(kw_only=True, eq=False)
class Checkpoint:
    """A model's outline, and a source that has its tensors. Back ends load from this.

    If a family describes the model, the outline is a whole `Architecture`.
    """

    folder: Path  # The tokenizer's files are here too, unless there is `gguf_metadata`.
    config: Mapping[str, Any] = attrs.field(repr=False)
    outline: Outline = attrs.field(repr=False)
    source: TensorSource = attrs.field(repr=False)
    end_tokens: frozenset[int]  # Those of the config. The tokenizer may have more.
    gguf_metadata: Metadata | None = attrs.field(default=None, repr=False)

    @property
    def has_family(self) -> bool:
        return isinstance(self.outline, Architecture)

    @property
    def architecture(self) -> Architecture:
        """The model's layers. Only a back end that needs a family may ask for them."""
        assert isinstance(self.outline, Architecture)
        return self.outline


def open_checkpoint(
    name: str, max_context: int | None = None, revision: str | None = None, backend: str = "auto"
) -> Checkpoint:
    """Open a folder, a GGUF file, or a model on the hub, which is downloaded unless it is cached.

    Args:
        backend: The value of ``--backend``, which decides whether a family describes the model.

    Raises:
        StartupError: If the checkpoint can't be found, is damaged or is not supported.
        NotADecoderError: If it is that of an embedding model or a rerank model.
    """
    files = locate(name, revision)
    if isinstance(files, Path):
        if backend == "transformers":
            raise StartupError(
                "the transformers back end reads only safetensors; leave out --backend for GGUF"
            )
        return _open_gguf(files, max_context)
    config = read_json(files.folder / "config.json")
    if purpose := find_purpose(files, config):
        raise NotADecoderError(name, purpose)
    outline = _outline(files.folder, config, max_context, backend)
    for file in _SIDE_FILES:
        files.fetch(file)
    if (files.folder / "adapter_config.json").exists():
        _logger.warning("%s has an adapter, which is not applied; merge it into the weights", name)
    end_tokens = _read_end_tokens(files.folder, config)
    source = SafetensorsSource(files, config)  # The large downloads come last.
    if isinstance(outline, Architecture):  # Otherwise they are checked as they are loaded.
        outline = _settle_tied_head(name, outline, source)
        _check_tensors(name, outline, source)
    return Checkpoint(
        folder=files.folder,
        config=config,
        outline=outline,
        source=source,
        end_tokens=end_tokens,
    )


def list_some(names: Collection[str]) -> str:
    """List the first few of some tensors' names, for a message."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def drop_expected(unused: Collection[str]) -> list[str]:
    """Return those of the unused tensors that may be a sign of a mistake."""
    return [name for name in unused if not _NOT_NEEDED.fullmatch(name)]


def _outline(
    folder: Path, config: Mapping[str, Any], max_context: int | None, backend: str
) -> Outline:
    lacks_family = str(config.get("model_type")) not in FAMILIES
    if backend == "transformers" or (backend == "auto" and lacks_family):
        # Imported here, so that other models start without PyTorch and `transformers`.
        from triolet.model._sources._library import outline_model

        return outline_model(folder, config, max_context)
    return describe(config, max_context)


def _open_gguf(path: Path, max_context: int | None) -> Checkpoint:
    # Imported here, so that other models start without the `gguf` package.
    from triolet.model._sources.gguf._config import read_config
    from triolet.model._sources.gguf._shards import read_shards
    from triolet.model._sources.gguf._tensors import GgufSource

    shards = read_shards(path)
    config, conversion = read_config(shards)
    architecture = describe(config, max_context, origin=f"the metadata of {path}")
    return Checkpoint(
        folder=path.parent,
        config=config,
        outline=architecture,
        source=GgufSource(shards, architecture, conversion),
        end_tokens=frozenset(),
        gguf_metadata=shards.metadata,
    )


def _read_end_tokens(folder: Path, config: Mapping[str, Any]) -> frozenset[int]:
    """Gather the ids from every place that has some. Each place has one id, or a list of them."""
    places = [
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
        ("generation_config.json", read_optional_json(folder / "generation_config.json")),
    ]
    tokens = set[int]()
    for file, values in places:
        if (ids := values.get("eos_token_id")) is not None:
            try:
                listed = ids if isinstance(ids, list) else [ids]
                tokens.update(check_integer("eos_token_id", each) for each in listed)
            except ValueError as error:
                raise StartupError(
                    f"{file} is wrong: {error}; restore the model's own file"
                ) from None
    return frozenset(tokens)


def _settle_tied_head(model: str, architecture: Architecture, source: TensorSource) -> Architecture:
    """If the config ties the head to the embedding, go by which of the two the files have.

    As in ``transformers``, either one stands for both, and two that differ are not tied.
    """
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    if architecture.head != architecture.embedding or head not in source.shapes:
        return architecture
    own = attrs.evolve(architecture.head, parts=(("lm_head", architecture.vocab_size),))
    if embedding not in source.shapes:
        return attrs.evolve(architecture, embedding=own, head=own)
    shape = own.outputs, own.inputs
    for name in head, embedding:
        check_tensor(model, source, name, shape)
    if are_equal(shape, *(functools.partial(source.read, name) for name in (head, embedding))):
        return architecture
    _logger.warning("%s ties its head in config.json, but has its own %s; using that", model, head)
    return attrs.evolve(architecture, head=own)


def _check_tensors(model: str, architecture: Architecture, source: TensorSource) -> None:
    needed = dict(architecture.tensor_shapes())
    for name, shape in needed.items():
        check_tensor(model, source, name, shape)
    others = source.shapes.keys() - needed.keys() - {"lm_head.weight"}  # That is a tied copy.
    # A layer that reads another's keys and values may have been saved with projections of its own.
    sharing = (it for it in architecture.sublayers_of(Attention) if it.keys_from)
    modules = (it.output.parts[0][0].removesuffix("o_proj") for it in sharing)
    spare = tuple(f"{module}{part}_" for module in modules for part in "kv")
    others = {name for name in others if not name.startswith(spare)}
    if unused := drop_expected(others):
        _logger.warning(
            "%s has tensors that its config.json has no use for, and they are ignored: %s",
            model,
            list_some(unused),
        )


def check_tensor(model: str, source: TensorSource, name: str, shape: tuple[int, ...]) -> None:
    if name not in source.shapes:
        raise StartupError(f"{model} lacks the tensor {name}; download or export it again")
    if source.shapes[name] != shape:
        raise StartupError(
            f"{model} has {name} in the shape {list(source.shapes[name])}, but its config.json "
            f"implies {list(shape)}; use the config.json that belongs to these weights"
        )
    source.check(name)
