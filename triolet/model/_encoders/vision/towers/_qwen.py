"""Qwen2-VL, Qwen2.5-VL and Qwen3.5. An image keeps its proportions, and is one tile."""

from __future__ import annotations

import math
from array import array
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import vision_utils
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as preprocessing

from triolet._protocol import ImageLayout, Tile
from triolet.model._encoders._matrices import Arithmetic, make_matrix
from triolet.model._encoders._pauses import cut
from triolet.model._encoders.vision._resizing import Size
from triolet.model._encoders.vision.towers._family import TowerShape, View, check_room
from triolet.model._encoders.vision.towers._layer import InPieces, Layer

_MAX_RATIO = 200  # Of the sides of an image. The library refuses more.
_TOWER_CLASSES = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}


class Qwen:
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, config: Any, settings: Any, max_image_tokens: int) -> None:
        self._config, vision = config, config.vision_config
        self.processor: Any = preprocessing.Qwen2VLImageProcessorPil.from_dict(settings)
        self.image_token: int = config.image_token_id
        self._patching = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        for name, size in zip(("patch", "merge", "temporal_patch"), self._patching, strict=True):
            if getattr(self.processor, f"{name}_size") != size:
                raise ValueError(f"the {name}_size of its preprocessor is not its tower's {size}")
        side = vision.patch_size * vision.spatial_merge_size
        check_room(max_image_tokens, 1)
        self._most: int = min(self.processor.size.longest_edge, max_image_tokens * side**2)
        self._least: int = min(self.processor.size.shortest_edge, self._most)
        max_tokens = min(
            max_image_tokens, _bound_tokens(self._least / side**2, self._most / side**2)
        )
        self.shape = TowerShape(
            token_side=side,
            token_pixels=side**2,
            token_patches=vision.spatial_merge_size**2,
            patch_values=3 * vision.temporal_patch_size * vision.patch_size**2,
            width=getattr(vision, "embed_dim", vision.hidden_size),
            outputs=getattr(vision, "out_hidden_size", vision.hidden_size),
            max_columns=math.isqrt(2 * _MAX_RATIO * max_tokens),  # Rows may be rounded down.
            max_tile_tokens=max_tokens,
            max_image_tokens=max_tokens,
            max_view_pixels=max_tokens * side**2,
            sample_side=9,
        )

    def plan(self, size: Size) -> list[View]:
        if max(size) > _MAX_RATIO * min(size):
            raise ValueError(f"no side may be more than {_MAX_RATIO} times the other")
        side, limit = self.shape.token_side, self.shape.max_image_tokens
        height, width = preprocessing.smart_resize(*size[::-1], side, self._least, self._most)
        # The library rounds sides up, which can take a narrow or a small image past the limit.
        short = min(min(height, width) // side, math.isqrt(limit))
        long = min(max(height, width) // side, limit // short)
        columns, rows = (long, short) if width >= height else (short, long)
        resized = Size(columns * side, rows * side)
        return [View(resized, resized)]

    def lay_out(self, views: list[View]) -> ImageLayout:
        columns, rows = (length // self.shape.token_side for length in views[0].size)
        tokens = array("i", [self.image_token]) * (rows * columns)
        return ImageLayout(tokens, (Tile(0, rows, columns),))

    def build(self) -> nn.Module:
        name, vision = self._config.model_type, self._config.vision_config
        modeling = getattr(getattr(transformers.models, name), f"modeling_{name}")
        with torch.device("meta"):
            tower = getattr(modeling, _TOWER_CLASSES[name])(vision)
        tower.rotary_emb = type(tower.rotary_emb)(vision)  # It is computed, and not loaded.
        return nn.ModuleDict({"visual": tower})

    def adapt(self, network: Any, arithmetic: Arithmetic) -> None:
        tower = network.visual
        # `embed` does this part. As a convolution, oneDNN would compile it for each size of image.
        first, tower.patch_embed = tower.patch_embed.proj, nn.Identity()
        network.patch_matrix = make_matrix(first.weight.flatten(1), first.bias, arithmetic)
        merger = tower.merger
        if hasattr(merger, "mlp"):
            merger.mlp[1] = merger.mlp[0].absorb(merger.mlp[1])
        else:  # Qwen3.5 has other names, and a GELU in its layers too.
            for mlp in merger, *(block.mlp for block in tower.blocks):
                mlp.act_fn = mlp.linear_fc1.absorb(mlp.act_fn)
        tower.merger = InPieces(merger, self.shape, arithmetic)
        for number, block in enumerate(tower.blocks):
            tower.blocks[number] = Layer(
                norms=(block.norm1, block.norm2),
                inputs=(block.attn.qkv,),
                output=block.attn.proj,
                mlp=block.mlp,
                num_heads=block.attn.num_heads,
                arithmetic=arithmetic,
            )

    def embed(self, network: Any, pixels: NDArray[np.float32], arithmetic: Arithmetic) -> Tensor:
        rows, columns = (length // self._patching[0] for length in pixels.shape[1:])
        tower, grid = network.visual, torch.tensor([[1, rows, columns]], device=arithmetic.device)
        hidden = torch.empty(rows * columns, self.shape.width, device=arithmetic.device)
        side, band_patches = self.shape.token_side, columns * self._patching[1]

        def embed_band(number: int) -> None:
            """A band has the patches of one row of positions."""
            lines = pixels[:, number * side : (number + 1) * side]
            patches, _, _ = self.processor.patchify(lines, *self._patching)
            for piece in cut(band_patches, arithmetic.piece_rows):
                values = torch.tensor(patches[piece], device=arithmetic.device)
                hidden[number * band_patches :][piece] = network.patch_matrix(values)

        arithmetic.crew.share(embed_band, range(pixels.shape[1] // side))
        has_places = hasattr(tower, "pos_embed")
        options = _add_places(tower, grid, hidden, arithmetic) if has_places else {}
        embeddings: Tensor = tower(hidden, grid, **options).pooler_output
        return embeddings


def _add_places(
    tower: Any, grid: Tensor, hidden: Tensor, arithmetic: Arithmetic
) -> dict[str, Tensor]:
    """Add Qwen3.5's learnt vector for each patch's place, which is a blend of four.

    The library would do that for all patches at once, in nine times their memory. So this returns
    the options that have it add zeros instead.
    """
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grid,
        tower.num_grid_per_side,
        tower.interpolation_mode,
        tower.interpolation_align_corners,
        tower.spatial_merge_size,
    )

    def add(piece: slice) -> None:
        hidden[piece].add_((tower.pos_embed(indices[piece]) * weights[piece, :, None]).sum(1))

    arithmetic.crew.share(add, cut(len(hidden), arithmetic.piece_rows))
    return {"interp_indices": indices[:1], "interp_weights": 0 * weights[:1]}


def _bound_tokens(least: float, most: float) -> int:
    """Return how many positions the library may give an image, when it aims for this range."""
    narrow = math.sqrt(_MAX_RATIO * most)  # Its short side is rounded up to one position.
    small = least + math.sqrt(least) * (math.sqrt(_MAX_RATIO) + 1) + 1  # Both are rounded up.
    return math.ceil(max(most, narrow, small))
