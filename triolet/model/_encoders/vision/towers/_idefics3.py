"""Idefics3 and SmolVLM. An image becomes a grid of square tiles, and one more of all of it."""

from __future__ import annotations

import itertools
import math
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.models.idefics3 import image_processing_pil_idefics3 as preprocessing
from transformers.models.idefics3 import modeling_idefics3 as modeling

from triolet._protocol import ImageLayout, Tile
from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders.vision._resizing import Size
from triolet.model._encoders.vision.towers._family import TowerShape, View, check_room
from triolet.model._encoders.vision.towers._layer import Layer

_BORDER = "<fake_token_around_image>"


class Idefics3:
    """SmolVLM's classes in the library are copies of those that are used here."""

    placeholder = "<image>"

    def __init__(self, config: Any, settings: Any, folder: Path, max_image_tokens: int) -> None:
        self._config, vision = config, config.vision_config
        self.processor: Any = preprocessing.Idefics3ImageProcessorPil.from_dict(settings)
        self.image_token: int = config.image_token_id
        self._side: int = self.processor.max_image_size["longest_edge"]
        self._longest: int = min(self.processor.size.longest_edge, preprocessing.MAX_IMAGE_SIZE)
        token_side = vision.patch_size * config.scale_factor
        # The tower ignores the pixels that make no whole patch, as it does in the 2B models.
        self._tokens_across, rest = divmod(self._side, token_side)
        if rest >= vision.patch_size or not self._tokens_across:
            raise ValueError(f"a tile of {self._side} pixels is no multiple of {token_side}")
        tile_tokens = self._tokens_across**2
        check_room(max_image_tokens, tile_tokens)
        across = math.ceil(self._longest / self._side) if self.processor.do_image_splitting else 1
        self._max_tiles = min(max_image_tokens // tile_tokens, _count_tiles(across, across))
        self.shape = TowerShape(
            token_side=token_side,
            token_pixels=math.ceil(self._side**2 / tile_tokens),
            token_patches=config.scale_factor**2,
            patch_values=3 * vision.patch_size**2,
            width=vision.hidden_size,
            outputs=config.text_config.hidden_size,
            max_columns=self._tokens_across,
            max_tile_tokens=tile_tokens,
            max_image_tokens=self._max_tiles * tile_tokens,
            max_view_pixels=max(self._longest + 1, across * self._side) ** 2,
            sample_side=self._tokens_across,
        )
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        grids = itertools.product(range(1, across + 1), repeat=2)
        self._layouts = {
            grid: self._write_layout(tokenizer, *grid)
            for grid in grids
            if _count_tiles(*grid) <= self._max_tiles
        }

    def plan(self, size: Size) -> list[View]:
        tile = Size(self._side, self._side)
        if not self.processor.do_image_splitting:
            return [View(_scale(size, self._longest)), View(tile, tile)]
        longest = self.processor.size.longest_edge
        while True:
            scaled = _scale(size, longest)
            columns, rows = self._fit_grid(scaled)
            if (columns, rows) in self._layouts:
                break
            longest = (max(columns, rows) - 1) * self._side  # The next smaller grid.
        views = [View(scaled), View(Size(columns * self._side, rows * self._side), tile)]
        return views if columns * rows == 1 else [*views, View(tile, tile)]

    def lay_out(self, views: list[View]) -> ImageLayout:
        width, height = views[1].size
        return self._layouts[width // self._side, height // self._side]

    def build(self) -> nn.Module:
        with torch.device("meta"):
            tower = modeling.Idefics3VisionTransformer(self._config.vision_config)
            connector = modeling.Idefics3Connector(self._config)  # type: ignore[no-untyped-call]
        return nn.ModuleDict({"vision_model": tower, "connector": connector})

    def adapt(self, network: Any, arithmetic: Arithmetic) -> None:
        layers = network.vision_model.encoder.layers
        for number, layer in enumerate(layers):
            attention, mlp = layer.self_attn, layer.mlp
            mlp.activation_fn = mlp.fc1.absorb(mlp.activation_fn)
            layers[number] = Layer(
                norms=(layer.layer_norm1, layer.layer_norm2),
                inputs=(attention.q_proj, attention.k_proj, attention.v_proj),
                output=attention.out_proj,
                mlp=mlp,
                num_heads=attention.num_heads,
                arithmetic=arithmetic,
            )

    def embed(self, network: Any, pixels: NDArray[np.float32], arithmetic: Arithmetic) -> Tensor:
        batch = torch.from_numpy(pixels)[None].to(arithmetic.device)
        embeddings: Tensor = network.connector(network.vision_model(batch).last_hidden_state)
        return embeddings[0]

    def _fit_grid(self, size: Size) -> tuple[int, int]:
        """Stretch the longer side to whole tiles, and round the other up. Return columns, rows."""
        ratio, side = size.width / size.height, self._side
        count = math.ceil(max(size) / side)
        if size.width >= size.height:
            return count, max(1, math.ceil(int(count * side / ratio) / side))
        return max(1, math.ceil(int(count * side * ratio) / side)), count

    def _write_layout(self, tokenizer: Any, columns: int, rows: int) -> ImageLayout:
        tile, text = self.placeholder * self._tokens_across**2, ""
        if columns * rows > 1:
            for row in range(1, rows + 1):
                marks = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
                text += "".join(_BORDER + mark + tile for mark in marks) + "\n"
            text += "\n"
        text += f"{_BORDER}<global-img>{tile}{_BORDER}"
        tokens = array("i", tokenizer.encode(text, add_special_tokens=False).ids)
        places = [place for place, token in enumerate(tokens) if token == self.image_token]
        if len(places) != text.count(self.placeholder):
            raise ValueError(f"its tokenizer's {self.placeholder} is not token {self.image_token}")
        across = self._tokens_across
        return ImageLayout(tokens, tuple(Tile(it, across, across) for it in places[:: across**2]))


def _count_tiles(columns: int, rows: int) -> int:
    return 1 if columns * rows == 1 else columns * rows + 1


def _scale(size: Size, longest: int) -> Size:
    empty = np.empty((0, size.height, size.width))  # The library looks only at its shape.
    height, width = preprocessing.get_resize_output_image_size(empty, longest)
    return Size(width, height)
