"""A chat with two images, as steps take it. Its embeddings and logits are ``transformers``' own."""

from array import array
from pathlib import Path

import attrs
import numpy as np
import torch

from tests.vision_checkpoints import picture, user
from triolet._protocol import Embedded, Media, Tile

REPLY_TOKENS = 8


@attrs.frozen
class ImageChat:
    folder: Path
    tokens: list  # The prompt, and the start of its greedy reply.
    tiles: list
    embedded: list  # One for each tile.
    logits: np.ndarray


def chat_with_images(reference):
    """One image is wide and the other is tall."""
    prompt = reference.prompt([user("Is", picture(0, 56, 24), "like", picture(1, 24, 40), "?")])
    tokens, config = prompt.tokens + prompt.greedy(REPLY_TOKENS), reference.model.config
    places = [place for place, token in enumerate(tokens) if token == config.image_token_id]
    tiles, embedded, values, done = [], [], prompt.embeddings(), 0
    inputs = prompt.inputs | {"input_ids": torch.tensor([tokens]), "attention_mask": None}
    if reference.is_qwen:
        grids = (inputs["image_grid_thw"][:, 1:] // 2).tolist()
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    else:
        grids = [(2, 2)] * (len(places) // 4)
    for rows, columns in grids:
        tiles.append(tile := Tile(places[done], rows, columns))
        own = values[done : (done := done + rows * columns)]
        embedded.append(Embedded(tile.start, tile.end, array("f", own.tobytes())))
    logits = attrs.evolve(prompt, inputs=inputs).logits()
    return ImageChat(reference.folder, tokens, tiles, embedded, logits)


def with_media(plain, chat):
    """Give a span the tiles, and the embeddings of those that it has yet to finish."""
    embedded = [each for each in chat.embedded if each.end > plain.start]
    return attrs.evolve(plain, media=Media(chat.tiles, embedded))
